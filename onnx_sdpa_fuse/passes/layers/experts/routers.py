"""Routers that a device computes in fused nodes, and with the same ties as a TopK.

    Softmax → TopK → … → MoE → Mul          becomes   MoE
    Sigmoid → groups → TopK → … → MoE → Mul   becomes   MoEGroupRouter → MoE

This follows a conversion to float16, as only some types of MoE break ties alike.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    data_results,
    data_sources,
    is_new,
    is_private,
    kind,
    operand,
    operands,
    produced_by,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.layers.experts.choices import are_distinct
from onnx_sdpa_fuse.passes.layers.experts.emit import as_rows, routing_of_node
from onnx_sdpa_fuse.passes.layers.experts.groups import GroupRouter, group_router_of
from onnx_sdpa_fuse.passes.layers.experts.mixtures import OPERATORS, Routing
from onnx_sdpa_fuse.passes.layers.experts.rows import (
    maker,
    origin,
    spellings,
    uncast,
    without_number,
)
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

# Beside the sum of a Softmax's best weights, this is lost in float32. Sigmoids can be as small.
_NEGLIGIBLE = 1.01e-20
_NOT_CHOSEN = -1000.0  # As a logit.
_KEEPING_NAN = operators.RESHAPES | operators.CASTS | operators.NORMS | {"Identity", "Mul", "Div"}


class _Weights(NamedTuple):
    """`factor * scores / (sum(scores) + epsilon)`, without the division if `epsilon` is None."""

    scores: ir.Value
    factor: float
    epsilon: float | None

    @property
    def are_normalised(self) -> bool:
        return self.epsilon is not None and self.epsilon <= _NEGLIGIBLE


def _fused_router(site: Site) -> Match | None:
    facts, node = site.facts, maker(operand(site.node), site.facts, *OPERATORS)
    if node is None or not (is_new(node) and is_new(site.node)):
        return None
    dtype, routing = facts.dtype(node.outputs[0]) or FLOAT, routing_of_node(node, facts)
    if routing is None or not maker(operand(site.node, 1), facts, "ReduceSum"):
        return None
    if PRECISIONS.get(dtype) not in site.analyses.backend.device.breaks_ties_as_top_k:
        return None
    if not _is_added_to_its_tokens(site.result, operand(node)):
        raise UnprovenError("without a residual, only the router's weights would keep a NaN")
    ranking = maker(routing.choices, facts, "TopK")
    if ranking is None or not (are_distinct(routing, facts) and attribute(ranking, "largest", 1)):
        raise UnprovenError("it does not choose a fixed number of the best experts")
    weights = _weights_of(routing, facts)
    picking = maker(weights.scores, facts, "GatherElements")
    if picking and maker(operand(picking), facts, "Sigmoid"):
        router = group_router_of(routing, picking, ranking, facts)
        return _with_group_router(site, node, routing, weights, router)
    logits, normalises = _softmax_behind(weights, ranking, routing, facts)
    if dtype not in map(facts.dtype, spellings(logits, facts)):
        raise UnprovenError("it chooses by finer numbers than MoE would")

    def emit(builder: Builder) -> list[ir.Value]:
        rows = as_rows(builder, logits, (routing.tokens, routing.experts), dtype, facts)
        mixed = _rerouted(builder, node, rows, normalises=normalises)
        return [_finished(builder, mixed, weights.factor, dtype, site)]

    return Match("", kind(node), [site.result], emit, dtype=dtype)


def _is_added_to_its_tokens(result: ir.Value, tokens: ir.Value) -> bool:
    """Given logits that are NaN, MoE gives finite numbers. A residual then brings the NaN back."""
    sources = set(walk([tokens], lambda each: data_sources(each, _KEEPING_NAN)))

    def onwards(value: ir.Value) -> list[ir.Value]:
        return data_results(value, _KEEPING_NAN | {"Add"}) if is_private(value) else []

    sums = (produced_by(each, "Add") for each in walk([result], onwards))
    return any(not sources.isdisjoint(map(uncast, operands(each))) for each in sums if each)


def _weights_of(routing: Routing, facts: Facts) -> _Weights:
    scores, factor = without_number(routing.weights, "Mul", facts)
    factor = 1 if factor is None else factor
    if (division := maker(scores, facts, "Div")) is None:
        return _Weights(scores, factor, None)
    scores, divisor = operands(division)
    summed, epsilon = without_number(divisor, "Add", facts)
    total, shape = maker(summed, facts, "ReduceSum"), facts.shape(scores)
    if (
        total is None
        or origin(operand(total), facts) is not origin(scores, facts)
        or reduced_axes(total, facts) != [facts.rank(operand(total)) - 1]
        or {facts.shape(operand(total))[-1], shape[-1]} != {routing.chosen}
        or facts.shape(divisor) != (*shape[:-1], 1)
    ):
        raise UnprovenError("its weights are not divided by their sum")
    return _Weights(scores, factor, epsilon or 0)


def _softmax_behind(
    weights: _Weights, ranking: ir.Node, routing: Routing, facts: Facts
) -> tuple[ir.Value, bool]:
    """Return the logits, and whether the weights of the chosen experts add up to 1."""
    if weights.epsilon is not None and not weights.are_normalised:
        raise UnprovenError("its weights are not divided by their sum")
    scores, ranked = weights.scores, operand(ranking)
    if softmax := maker(scores, facts, "Softmax"):
        _check_works_on_rows(softmax, routing.chosen, facts)
        if origin(operand(softmax), facts) is ranking.outputs[0]:
            return ranked, True
    elif origin(scores, facts) is ranking.outputs[0]:
        if (softmax := maker(ranked, facts, "Softmax")) is None:
            raise UnprovenError("its scores are no Softmax over all experts")
        _check_works_on_rows(softmax, routing.experts, facts)
        return operand(softmax), weights.are_normalised
    raise UnprovenError("its weights are not those of the best experts, or their Softmax")


def _check_works_on_rows(softmax: ir.Node, width: int, facts: Facts) -> None:
    shape = facts.shape(operand(softmax))
    if facts.axis(softmax, 1 if facts.opset < 13 else -1) != len(shape) - 1 or shape[-1] != width:
        raise UnprovenError("its router does not work along the experts")


def _with_group_router(
    site: Site, node: ir.Node, routing: Routing, weights: _Weights, router: GroupRouter
) -> Match:
    facts, dtype = site.facts, site.facts.dtype(node.outputs[0]) or FLOAT

    def emit(builder: Builder) -> list[ir.Value]:
        """In float32, so that the checks can give it the original's logits, ties and all."""
        given = as_rows(builder, router.logits, (routing.tokens, routing.experts), FLOAT, facts)
        logits = builder.call(
            operators.GROUP_ROUTER,
            given,
            builder.constant(router.bias),
            n_group=router.groups,
            topk_group=router.chosen_groups,
            group_topk=router.summed,
            top_k=routing.chosen,
            router_sentinel=_NOT_CHOSEN,
        )
        if weights.epsilon is not None:
            # It raises a sigmoid to 1e-20. Below that, the logarithm is the logit itself.
            logits = builder.op("Min", logits, given)
        mixed = _rerouted(builder, node, builder.cast(logits, dtype), normalises=True)
        if weights.epsilon != 0:
            total = builder.sum(builder.op("Exp", logits), 1)
            if weights.epsilon is not None:
                divisor = builder.op("Add", total, builder.constant(weights.epsilon))
                total = builder.op("Div", total, divisor)
            mixed = builder.op("Mul", mixed, builder.cast(total, dtype))
        return [_finished(builder, mixed, weights.factor, dtype, site)]

    return Match("router of experts", operators.GROUP_ROUTER, [site.result], emit, dtype=FLOAT)


def _rerouted(builder: Builder, node: ir.Node, logits: ir.Value, *, normalises: bool) -> ir.Value:
    tokens, _, *stored = node.inputs
    settings = settings_of(node) | {"normalize_routing_weights": int(normalises)}
    return builder.call(kind(node), tokens, logits, *stored, **settings)


def _finished(
    builder: Builder, mixed: ir.Value, factor: float, dtype: ir.DataType, site: Site
) -> ir.Value:
    """Return `mixed` times `factor`, in the type of the value that it replaces."""
    wanted = site.facts.dtype(site.result) or dtype
    if factor != 1:
        mixed = builder.op("Mul", mixed, builder.constant(factor, dtype))
    return mixed if wanted == dtype else builder.cast(mixed, wanted)


RULE = Rule(
    "router of experts",
    ("Mul",),
    _fused_router,
    emits=(*OPERATORS, operators.GROUP_ROUTER),
)
