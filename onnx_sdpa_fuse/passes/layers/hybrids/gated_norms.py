"""The RMS norm of each head after a delta rule, and its gate, as one node.

RMSNorm(GatedDeltaNet(...)) * SiLU(z)   ->   GatedRMSNorm(GatedDeltaNet(...), gain, z)
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.layouts import rearranged, trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    data_results,
    data_sources,
    is_private,
    kind,
    operand,
    operands,
    produced_by,
    producers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators import DELTA_NET, GATED_RMS_NORM
from onnx_sdpa_fuse.passes.layers.formulas import Formula, expansions
from onnx_sdpa_fuse.passes.layers.norms import read_norm
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View

_TITLE = "gated RMS norm"
_LAYOUT = operators.REARRANGING | operators.CASTS


class _Norm(NamedTuple):
    x: ir.Value
    gain: ir.Value
    epsilon: float


def _gated_norm(site: Site) -> Match | None:
    for normed, gated in (operands(site.node), operands(site.node)[::-1]):
        gate = _gate(gated, site.facts)
        norm = gate and _norm(normed, site.facts)
        if gate and norm and (match := _as_node(site, norm, *gate)):
            return match
    return None


def _gate(value: ir.Value, facts: Facts) -> tuple[ir.Value, str] | None:
    """Return z and the activation, if `value` is SiLU(z) or sigmoid(z)."""
    if (node := produced_by(value, operators.QUICK_GELU)) and attribute(node, "alpha") == 1:
        return operand(node), "silu"
    for found in expansions(value, ("Sigmoid",), facts):
        for call in (each for each in found.formula.calls("Sigmoid") if each.argument == found.x):
            if found.formula in (Formula.of(call), found.x * Formula.of(call)):
                return found.source, "sigmoid" if found.formula == Formula.of(call) else "silu"
    return None


def _norm(value: ir.Value, facts: Facts) -> _Norm | None:
    """Read an RMS norm of the last axis, with one stored gain."""
    node = produced_by(trace(value, facts, casts=True).passed[0], *operators.RMS_NORMS)
    if node is not None and trace(value, facts, casts=True).view == facts.view(node.outputs[0]):
        is_last = facts.axis(node, -1) == facts.rank(operand(node)) - 1
        epsilon = attribute(node, "epsilon", 1e-5)
        return _Norm(operand(node), operand(node, 1), epsilon) if is_last else None
    for found in expansions(value, ("ReduceMean", "ReduceSum"), facts):
        norm = read_norm(found, facts)
        if norm is None or norm.is_centred or norm.shift.items:
            continue
        for gain in (each for each in norm.gain.atoms if isinstance(each, ir.Value)):
            if norm.gain == Formula.of(gain) and norm.axes == (facts.rank(value) - 1,):
                return _Norm(found.source, gain, norm.epsilon)
    return None


def _after_delta_rule(value: ir.Value, facts: Facts) -> ir.Value | None:
    """Return the result of GatedDeltaNet, if `value` has its elements in their order."""
    *_, source = passed = list(walk([value], lambda each: data_sources(each, _LAYOUT)))
    node = produced_by(source, DELTA_NET)
    if node is None or source is not node.outputs[0]:
        return None
    view: View | None = facts.view(source)
    for each in reversed(passed[:-1]):
        (step,) = producers([each])
        if kind(step) in operators.CASTS and facts.dtype(each) not in (facts.dtype(source), FLOAT):
            return None
        view = view and rearranged(view, step, facts)
    return source if view and view.is_plain else None


def _as_node(site: Site, norm: _Norm, gate: ir.Value, activation: str) -> Match | None:
    facts, shape = site.facts, site.facts.shape(site.result)
    x = _after_delta_rule(norm.x, facts)
    fits = (
        facts.shape(norm.x) == facts.shape(gate) == shape and facts.shape(norm.gain) == shape[-1:]
    )
    if x is None or not fits or facts.rank(x) != 4:
        return None
    batch, length, heads, size = facts.shape(x)
    rows, dtype = (batch, length, heads * size), facts.dtype(x) or FLOAT
    if sizes.divide_exactly(rows[-1], shape[-1]) is None:
        return None  # The norm spans several tokens.
    z = trace(gate, facts, casts=True)
    if z.dtype != dtype and dtype != FLOAT:
        return None  # The gate would be rounded.
    last = _last_copy(site.result, facts)

    def emit(builder: Builder) -> list[ir.Value]:
        result = builder.call(
            GATED_RMS_NORM,
            builder.reshape(x, facts.shape(x), rows),
            builder.converted(facts.view(norm.gain), facts.dtype(norm.gain) or dtype, dtype),
            builder.converted(z.view.reshape(rows), z.dtype, dtype),
            epsilon=float(norm.epsilon),
            activation=activation,
        )
        view = View.of(result, rows).reshape(facts.shape(last))
        return [builder.converted(view, dtype, facts.dtype(last) or dtype)]

    return Match(_TITLE, GATED_RMS_NORM, [last], emit, [norm.x], dtype=dtype)


def _last_copy(value: ir.Value, facts: Facts) -> ir.Value:
    """Follow `value` through one Cast and one Reshape, which mostly undo those before the norm."""
    for kinds in (["Cast"], ["Reshape"]):
        following = data_results(value, kinds) if is_private(value) else []
        known = (each for each in following if each.graph is value.graph and facts.has_shape(each))
        value = next(known, value)
    return value


RULE = Rule(_TITLE, ("Mul",), _gated_norm, emits=(GATED_RMS_NORM,))
