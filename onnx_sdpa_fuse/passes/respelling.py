"""Other ways to write a Softmax, brought into the form at which matching starts."""

import itertools
import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.match.surroundings import lies_between_products
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import reduction_behind, trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.idioms import Bindings, Idiom
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, produced_by, readers
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, rule_pass

_NORMALISED = Idiom(
    lambda op, x, total: x / total,
    lambda op, x, total: x * op.Reciprocal(total),
)
_GUARDED = Idiom(
    lambda op, x, total, least, fill: op.Where(op.Greater(total, least), x / total, fill),
    lambda op, x, total, least, one, fill: op.Where(
        is_positive := op.Greater(total, least), x / op.Where(is_positive, total, one), fill
    ),
)


def _reduced_axis(total: ir.Value, reduction: str, facts: Facts) -> tuple[ir.Value, int]:
    """What `total` reduces, and along which axis."""
    node, axes = reduction_behind(total, facts)
    if kind(node) != reduction or len(axes) != 1:
        raise UnprovenError(f"'{total.name}' is no {reduction} along one axis")
    return operand(node), axes[0]


def _summed_axis(parts: Bindings, facts: Facts) -> int:
    summed, axis = _reduced_axis(parts["total"], "ReduceSum", facts)
    if facts.original(summed) is not facts.original(parts["x"]):
        raise UnprovenError("the sum is of another tensor")
    return axis


def _without_maximum(value: ir.Value, axis: int, facts: Facts) -> ir.Value:
    """What is the same throughout a row cancels, such as the row's maximum."""
    node = produced_by(value, "Sub")
    if node is None or facts.shape(operand(node)) != facts.shape(value):
        return value
    shift = trace(operand(node, 1), facts).view.expand(facts.shape(value))
    return value if shift.varies_along(axis) else operand(node)


def _softmax(builder: Builder, scores: ir.Value, axis: int, rank: int) -> ir.Value:
    """Before opset 13, a Softmax takes in every axis from `axis` on."""
    if builder.opset >= 13 or axis == rank - 1:
        return builder.op("Softmax", scores, axis=axis)
    order = list(range(rank))
    order[axis], order[-1] = order[-1], axis
    weights = builder.op("Softmax", builder.op("Transpose", scores, perm=tuple(order)), axis=-1)
    return builder.op("Transpose", weights, perm=tuple(order))


def _as_softmax(site: Site, scores: ir.Value, axis: int) -> Match | None:
    if not lies_between_products(site.node, site.facts):
        return None
    rank = site.facts.rank(scores)
    return Match(
        "written-out Softmax",
        "Softmax",
        [site.result],
        lambda builder: [_softmax(builder, scores, axis, rank)],
    )


def _quotient_of_exponentials(site: Site) -> Match | None:
    """`exp(x - max) / sum(exp(x - max))`, with or without the maximum."""
    if not any(produced_by(value, "Exp") for value in operands(site.node)):
        return None
    for parts in site.matches(_NORMALISED):
        if exponential := produced_by(parts["x"], "Exp"):
            axis = _summed_axis(parts, site.facts)
            return _as_softmax(site, _without_maximum(operand(exponential), axis, site.facts), axis)
    return None


def _exponential_of_logarithm(site: Site) -> Match | None:
    """`exp(log_softmax(x))` and `exp(x - logsumexp(x))`."""
    facts, node = site.facts, produced_by(operand(site.node), "LogSoftmax", "Sub")
    if node is None or (kind(node) == "LogSoftmax" and facts.opset < 13):
        return None
    if not lies_between_products(site.node, facts):
        return None
    if kind(node) == "LogSoftmax":
        return _as_softmax(site, operand(node), facts.axis(node, -1))
    scores, axis = _reduced_axis(operand(node, 1), "ReduceLogSumExp", facts)
    return _as_softmax(site, scores, axis) if scores is operand(node) else None


class _LateMask(NamedTuple):
    """`Mul(weights, mask)` or `Where(mask, weights, 0)`, either way round."""

    node: ir.Node
    softmax: ir.Node
    other: ir.Value  # The mask of a Mul, or the fill of a Where.

    def before_the_softmax(self, builder: Builder, dtype: ir.DataType) -> ir.Value:
        scores = operand(self.softmax)
        if kind(self.node) == "Mul":
            return builder.op("Add", scores, builder.op("Log", self.other))
        condition, *choices = operands(self.node)
        hidden = builder.constant(-math.inf, dtype)
        return builder.op(
            "Where", condition, *(hidden if v is self.other else scores for v in choices)
        )


def _late_mask(value: ir.Value, facts: Facts) -> _LateMask | None:
    node = produced_by(value, "Mul", "Where")
    for weights, other in itertools.permutations(operands(node)[-2:] if node else (), 2):
        softmax = produced_by(weights, "Softmax")
        if node and softmax and weights is not other:
            is_mask = kind(node) == "Mul" or facts.number(other) == 0
            return _LateMask(node, softmax, other) if is_mask else None
    return None


def _renormalised(site: Site) -> Match | None:
    """JAX masks as `w * mask / sum(w * mask)`, which is the Softmax of `scores + log(mask)`."""
    facts, is_guarded = site.facts, kind(site.node) == "Where"
    parts = next(site.matches(_GUARDED if is_guarded else _NORMALISED), None)
    mask = parts and _late_mask(parts["x"], facts)
    if not (parts and mask) or facts.opset < 13 or not (dtype := facts.dtype(site.result)):
        return None
    axis = _summed_axis(parts, facts) - facts.rank(parts["x"])
    if axis != facts.axis(mask.softmax, -1) - facts.rank(operand(mask.softmax)):
        return None
    if is_guarded and not facts.number(parts["least"]) == facts.number(parts["fill"]) == 0:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        weights = builder.op("Softmax", mask.before_the_softmax(builder, dtype), axis=axis)
        if is_guarded:
            weights = builder.op("Where", builder.op("IsNaN", weights), parts["fill"], weights)
        return [weights]

    inner = [node.outputs[0] for node in readers(parts["x"])]
    match = Match("mask after the Softmax", "Softmax", [site.result], emit, inner)
    return match if lies_between_products(mask.softmax, facts) else None


RULES = [
    Rule("written-out Softmax", ("Div", "Mul"), _quotient_of_exponentials),
    Rule("written-out Softmax", ("Exp",), _exponential_of_logarithm),
    Rule("mask after the Softmax", ("Div", "Where"), _renormalised),
]
respell_softmax = rule_pass(RULES, only_prepares=True)
