"""GELU, tanh GELU and SiLU as one node each, with the bias of the layer before them."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.operators import BIAS_GELU, FAST_GELU, GELU, QUICK_GELU
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.passes.layers.formulas import Call, Expansion, Formula, expansions, left_over
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

_STANDARD_OPSET = 20
_SHORTEST_RUN = 256  # BiasGelu gives each run a block of threads.


def _is_gelu(found: Expansion, gate: Call) -> bool:
    x, tolerance = found.x, found.tolerance
    cubic = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    argument = cubic if gate.function == "Tanh" else x * math.sqrt(0.5)
    outer = (x * Formula.of(gate) + x) * 0.5
    return gate.argument.is_close(argument, tolerance) and found.formula.is_close(outer, tolerance)


def _written_out_gelu(site: Site) -> Match | None:
    for found in expansions(site.result, ("Erf", "Tanh"), site.facts):
        for gate in found.formula.calls("Erf", "Tanh"):
            if _is_gelu(found, gate):
                return _as_gelu(site, found, is_tanh=gate.function == "Tanh")
    return None


def _as_gelu(site: Site, found: Expansion, *, is_tanh: bool) -> Match | None:
    if is_tanh and not site.facts.rank(site.result):
        raise UnprovenError("the fused node takes no scalar")
    operator = FAST_GELU if is_tanh else GELU
    if not site.objection(operator):
        return found.replaced("GELU", operator, lambda builder, x, _: builder.call(operator, x))
    form = "tanh" if is_tanh else None
    match = found.replaced(
        "GELU", "Gelu", lambda builder, x, _: builder.op("Gelu", x, approximate=form)
    )
    return (
        dataclasses.replace(match, opset=_STANDARD_OPSET)
        if site.allows_opset(_STANDARD_OPSET)
        else None
    )


def _written_out_silu(site: Site) -> Match | None:
    """`x * sigmoid(alpha * x)`. onnxruntime joins the node with the Mul of a gate as it loads."""
    for found in expansions(site.result, ("Sigmoid",), site.facts):
        for gate in found.formula.calls("Sigmoid"):
            slope, _ = gate.argument.split(found.source)
            is_linear = gate.argument == found.x * slope.constant
            if is_linear and found.formula == found.x * Formula.of(gate):
                return _as_silu(found, slope.constant)
    return None


def _as_silu(found: Expansion, alpha: float) -> Match:
    return found.replaced(
        "SiLU", QUICK_GELU, lambda builder, x, _: builder.call(QUICK_GELU, x, alpha=alpha)
    )


def _with_bias(site: Site) -> Match | None:
    """Even a bias of zeros pays: on CUDA, BiasGelu takes half the time of Gelu."""
    facts, x, dtype = site.facts, operand(site.node), site.facts.dtype(site.result) or FLOAT
    is_tanh = kind(site.node) == FAST_GELU or attribute(site.node, "approximate") == "tanh"
    width = facts.shape(x)[-1] if facts.rank(x) else None
    biased = bias_before(x, facts)
    if not (len(operands(site.node)) == 1 and dtype in PRECISIONS and isinstance(width, int)):
        return None
    if biased is None and is_tanh:
        return None
    operator = FAST_GELU if is_tanh else BIAS_GELU

    def emit(builder: Builder) -> list[ir.Value]:
        if biased is None:
            return [builder.call(operator, x, builder.constant(np.zeros(width), dtype))]
        return [builder.call(operator, x, builder.view(biased.bias)), biased.before]

    values = [site.result, biased.after] if biased else [site.result]
    return Match("GELU with its bias", operator, values, emit)


def _on_runs(site: Site) -> Match | None:
    """After a convolution, the last axis may vary. Zeros can be added to any run of elements."""
    facts, x, dtype = site.facts, operand(site.node), site.facts.dtype(site.result) or FLOAT
    is_exact = kind(site.node) != FAST_GELU and attribute(site.node, "approximate") != "tanh"
    if not (is_exact and site.analyses.backend.device.bias_costs_a_pass and dtype in PRECISIONS):
        return None
    shape = facts.shape(x)
    fitting = [size for size in shape if isinstance(size, int) and size >= _SHORTEST_RUN]
    if not fitting:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        runs = builder.op("Reshape", x, builder.shape((-1, fitting[0])))
        result = builder.call(BIAS_GELU, runs, builder.constant(np.zeros(fitting[0]), dtype))
        return [builder.op("Reshape", result, builder.op("Shape", x))]

    return Match("GELU with its bias", BIAS_GELU, [site.result], emit)


_ENDS = ("Mul", "Add", "Div", "Cast")
WRITTEN_OUT = [
    Rule("GELU", _ENDS, _written_out_gelu, emits=operators.GELUS),
    Rule("SiLU", _ENDS, _written_out_silu, emits=(QUICK_GELU,)),
    Rule("GELU", ("Erf",), left_over("GELU")),
]
WITH_BIAS = [
    Rule("GELU with its bias", operators.GELUS, _with_bias, emits=(BIAS_GELU, FAST_GELU)),
    Rule("GELU with its bias", operators.GELUS, _on_runs, emits=(BIAS_GELU,)),
]
