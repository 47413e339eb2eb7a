"""Hidden keys that a kernel wants appended, added to the parts of a bias and not to their sum.

    Pad(position_bias + mask, -inf)   becomes   longer(position_bias) + Pad(mask, -inf)

On CUDA, a Pad of all scores takes longer than the sum itself.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    is_new,
    is_private,
    kind,
    operand,
    operands,
    optional_input,
    produced_by,
)
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, rule_pass
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

_Emit: TypeAlias = Callable[[Builder], ir.Value]


def pad_the_parts_of_biases(analyses: Analyses) -> Proposal:
    pads = {node for node in analyses.nodes if kind(node) == "Pad" and is_new(node)}
    pads = {node for node in pads if produced_by(operand(node), "Add")}
    if not pads:
        return Proposal()
    return rule_pass([Rule("", ("Pad",), _padded_sum).only_at(pads)])(analyses)


def _padded_sum(site: Site) -> Match | None:
    facts, total, fill = site.facts, operand(site.node), optional_input(site.node, 2)
    addition, amounts = produced_by(total, "Add"), operand(site.node, 1)
    *others, count = facts.sizes(amounts)
    if not (addition and fill and is_private(total)) or any(each != 0 for each in others):
        return None
    (soft, mask), shape = operands(addition), facts.shape(total)
    has_all_keys = facts.shape(soft)[-1:] == facts.shape(mask)[-1:] == shape[-1:]
    is_smaller = facts.rank(mask) == len(shape) and facts.shape(mask) != shape
    if facts.number(fill) != -math.inf or not (has_all_keys and is_smaller):
        return None
    longer = (
        _longer(soft, count, facts)
        if facts.shape(soft) == shape
        else _repeating(soft, count, facts)
    )
    if longer is None:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        return [builder.op("Add", longer(builder), builder.op("Pad", mask, amounts, fill))]

    return Match("", "", [site.result], emit, [total])


def _longer(value: ir.Value, count: Size, facts: Facts) -> _Emit | None:
    """Return the same as `_repeating`, if the nodes that give `value` can do that on their way."""
    node = value.producer()
    if node is None or not is_private(value):
        return None
    shape, sources = facts.shape(value), operands(node)
    if kind(node) == "Gather" and _picks_columns(node, facts):
        indices = _repeating(sources[1], count, facts)
        return lambda b: b.op("Gather", sources[0], indices(b), axis=facts.axis(node))
    if kind(node) == "Add" and all(facts.shape(each) == shape for each in sources):
        first, second = (_longer(each, count, facts) for each in sources)
        return (lambda b: b.op("Add", first(b), second(b))) if first and second else None
    if kind(node) in operators.RESHAPES and facts.shape(sources[0])[-1:] == shape[-1:]:
        source = _longer(sources[0], count, facts)
        old, new = ((*e[:-1], shape[-1] + count) for e in (facts.shape(sources[0]), shape))
        return (lambda builder: builder.reshape(source(builder), old, new)) if source else None
    return None


def _picks_columns(gather: ir.Node, facts: Facts) -> bool:
    """Whether the last axis of the result is that of the indices."""
    is_last = facts.axis(gather) == facts.rank(operand(gather)) - 1
    return is_last and facts.rank(operand(gather, 1)) > 0


def _repeating(value: ir.Value, count: Size, facts: Facts) -> _Emit:
    """Return `value` with its first column `count` more times at the end.

    A row then has no number that it did not have before, such as an infinity.
    """
    *rows, _ = facts.shape(value)

    def emit(builder: Builder) -> ir.Value:
        first = View.of(builder.slice(value, -1, 0, 1), (*rows, 1))
        return builder.op("Concat", value, builder.view(first.expand((*rows, count))), axis=-1)

    return emit
