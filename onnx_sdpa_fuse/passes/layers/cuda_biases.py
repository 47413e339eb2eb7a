"""Biases that operators of CUDA alone can add on their way."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import is_linear_result, joined, linear_behind, vector_of
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import is_private, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT16
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape

_BIAS_GELU = "com.microsoft.BiasGelu"
# BiasAdd gives each token one block of threads, which narrow tokens would leave idle.
_NARROWEST_SUM = 256
# BiasSplitGelu has kernels for these widths of its result, and no others.
_GATE_WIDTHS = (1280, 2560, 3072, 5120, 6144)


def _of_rank_3(shape: Shape) -> Shape:
    return shape[0], sizes.product(shape[1:-1]), shape[-1]


def _residual_with_bias(site: Site) -> Match | None:
    facts, shape = site.facts, site.facts.shape(site.result)
    if facts.dtype(site.result) != FLOAT16 or len(shape) < 3:
        return None
    x, skip = sorted(operands(site.node), key=lambda each: bias_before(each, facts) is None)
    biased, width = bias_before(x, facts), shape[-1]
    if biased is None or x is skip or {facts.shape(x), facts.shape(skip)} != {shape}:
        return None
    if not isinstance(width, int) or width < _NARROWEST_SUM:
        return None
    if not all(sizes.at_most(1, size) for size in shape):
        raise UnprovenError("its input may be empty")

    def emit(builder: Builder) -> list[ir.Value]:
        first, second = (builder.reshape(each, shape, _of_rank_3(shape)) for each in (x, skip))
        total = builder.call(operators.BIAS_ADD, first, builder.view(biased.bias), second)
        return [builder.reshape(total, _of_rank_3(shape), shape), biased.before]

    return Match("residual with its bias", operators.BIAS_ADD, [site.result, biased.after], emit)


def _gated_gelu(site: Site) -> Match | None:
    """`up(x) * gelu(gate(x))`, as in the feed-forward blocks of diffusion models."""
    facts = site.facts
    up, gated = sorted(operands(site.node), key=lambda each: bool(produced_by(each, _BIAS_GELU)))
    gelu = produced_by(gated, _BIAS_GELU)
    if gelu is None or facts.dtype(site.result) != FLOAT16:
        return None
    results, shape = (up, operand(gelu)), facts.shape(site.result)
    if not all(is_linear_result(each, facts) and is_private(each) for each in results):
        return None
    first, second = (linear_behind(each, facts) for each in results)
    if first.source != second.source or second.bias or not is_private(gated):
        return None
    if {first.shape, second.shape} != {shape} or len(shape) != 3 or shape[2] not in _GATE_WIDTHS:
        raise UnprovenError(f"the kernel takes only tokens of the widths {_GATE_WIDTHS}")
    second = dataclasses.replace(second, bias=vector_of(operand(gelu, 1), second.width, facts))

    def emit(builder: Builder) -> list[ir.Value]:
        both = joined(builder, (first, second), FLOAT16)
        assert both.bias is not None
        product = dataclasses.replace(both, bias=None).emit(builder)
        return [builder.call(operators.BIAS_SPLIT_GELU, product, builder.view(both.bias))]

    absorbed = [*first.values, *second.values, gated]
    return Match("gated GELU", operators.BIAS_SPLIT_GELU, [site.result], emit, absorbed)


RULES = [
    Rule("residual with its bias", ("Add",), _residual_with_bias),
    Rule("gated GELU", ("Mul",), _gated_gelu),
]
