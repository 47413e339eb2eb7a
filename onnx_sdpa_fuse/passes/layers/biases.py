"""The bias of a linear layer, which a later node can add on its way."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.axes import axis_map
from onnx_sdpa_fuse.facts.linear import Biased, added_bias
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import is_private, kind, operand

_MOST_STEPS = 16


def bias_before(value: ir.Value, facts: Facts) -> Biased | None:
    """Find a bias that reaches `value`, and nothing else, through steps that move whole tokens."""
    for _ in range(_MOST_STEPS):
        node = value.producer()
        if node is None or not is_private(value) or not facts.rank(value):
            return None
        if biased := added_bias(value, facts):
            return biased
        if not _only_moves_tokens(node, facts):
            return None
        value = operand(node)
    return None


def _only_moves_tokens(node: ir.Node, facts: Facts) -> bool:
    if kind(node) not in operators.REARRANGING | {"Gather", "Slice"}:
        return False
    source, result = operand(node), node.outputs[0]
    if not facts.has_shape(source) or facts.shape(source)[-1:] != facts.shape(result)[-1:]:
        return False
    if kind(node) in operators.RESHAPES:
        return True
    return axis_map(node, 0, facts).get(facts.rank(source) - 1) == facts.rank(result) - 1
