"""The bias of a linear layer, which a later node can add on its way."""

import contextlib
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import vector_of
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import is_private, kind, operand, operands, permutation
from onnx_sdpa_fuse.symbolic.views import View

_MOST_STEPS = 16


class Biased(NamedTuple):
    """`after` is `before` plus `bias`."""

    before: ir.Value
    after: ir.Value
    bias: View


def bias_before(value: ir.Value, facts: Facts) -> Biased | None:
    """A bias that reaches `value`, and nothing else, through steps that only move whole tokens."""
    for _ in range(_MOST_STEPS):
        node = value.producer()
        if node is None or not is_private(value) or not facts.rank(value):
            return None
        if kind(node) == "Add":
            before, bias = sorted(operands(node), key=facts.fixed.__contains__)
            with contextlib.suppress(UnprovenError):
                vector = vector_of(bias, facts.shape(value)[-1], facts)
                is_whole = before not in facts.fixed and facts.shape(before) == facts.shape(value)
                return Biased(before, value, vector) if is_whole else None
        if not _keeps_channels(node, facts):
            return None
        value = operand(node)
    return None


def _keeps_channels(node: ir.Node, facts: Facts) -> bool:
    source, result = operand(node), node.outputs[0]
    if kind(node) not in traits.REARRANGING | {"Gather", "Slice"} or not facts.has_shape(source):
        return False
    last = facts.rank(source) - 1
    if facts.shape(source)[-1:] != facts.shape(result)[-1:]:
        return False
    match kind(node):
        case "Transpose":
            return permutation(node, last + 1)[-1] == last
        case "Gather":
            return facts.axis(node) != last
        case "Slice":
            return last not in slice_ranges(node, facts)
    return True
