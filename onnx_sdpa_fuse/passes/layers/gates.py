"""Gated feed-forward blocks as one product, and one operator of CUDA alone."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import (
    any_linear_behind,
    can_be_joined,
    is_linear_result,
    joined,
    linear_behind,
    vector_of,
)
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, is_private, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

# BiasSplitGelu has kernels for these widths of its result, and no others.
_GATE_WIDTHS = (1280, 2560, 3072, 5120, 6144)
_DEFAULT_SLOPE = 1.702  # Of QuickGelu.


def _gated_by(site: Site, activation: str) -> tuple[ir.Value, ir.Node] | None:
    """Return `up` and the activation in `up(x) * activation(gate(x))`, if only it reads them."""
    up, gated = sorted(operands(site.node), key=lambda each: bool(produced_by(each, activation)))
    node = produced_by(gated, activation)
    if node is None:
        return None
    results = (up, operand(node))
    are_layers = all(is_linear_result(each, site.facts) for each in results)
    return (up, node) if are_layers and all(map(is_private, (*results, gated))) else None


def _gated_gelu(site: Site) -> Match | None:
    """As in the feed-forward blocks of diffusion models."""
    if (found := _gated_by(site, operators.BIAS_GELU)) is None:
        return None
    (up, gelu), facts, shape = found, site.facts, site.facts.shape(site.result)
    first, second = (linear_behind(each, facts) for each in (up, operand(gelu)))
    if first.source != second.source or second.bias:
        return None
    if {first.shape, second.shape} != {shape} or len(shape) != 3 or shape[2] not in _GATE_WIDTHS:
        raise UnprovenError(f"the kernel takes only tokens of the widths {_GATE_WIDTHS}")
    second = dataclasses.replace(second, bias=vector_of(operand(gelu, 1), second.width, facts))

    def emit(builder: Builder) -> list[ir.Value]:
        both = joined(builder, (first, second), facts.dtype(up) or FLOAT)
        assert both.bias is not None
        product = dataclasses.replace(both, bias=None).emit(builder)
        return [builder.call(operators.BIAS_SPLIT_GELU, product, builder.view(both.bias))]

    absorbed = [*first.values, *second.values, gelu.outputs[0]]
    return Match("gated GELU", operators.BIAS_SPLIT_GELU, [site.result], emit, absorbed)


def _gated_silu(site: Site) -> Match | None:
    """This saves a launch and no work, so it pays only in a decoder's short runs."""
    found = _gated_by(site, operators.QUICK_GELU)
    if found is None or site.analyses.interface.shared_cache is None:
        return None
    (up, silu), facts, shape = found, site.facts, site.facts.shape(site.result)
    first, second = layers = [any_linear_behind(each, facts) for each in (operand(silu), up)]
    if first.source != second.source or {first.shape, second.shape} != {shape} or len(shape) != 3:
        return None
    if not can_be_joined(layers):
        raise UnprovenError("its layers are not quantised alike")

    def emit(builder: Builder) -> list[ir.Value]:
        both, slope = (
            joined(builder, layers, facts.dtype(up) or FLOAT),
            attribute(silu, "alpha", _DEFAULT_SLOPE),
        )
        return [builder.call(operators.SWIGLU, both.emit(builder), activation_alpha=slope)]

    absorbed = [*first.values, *second.values, silu.outputs[0]]
    return Match("gated SiLU", operators.SWIGLU, [site.result], emit, absorbed)


RULES = [
    Rule("gated GELU", ("Mul",), _gated_gelu, emits=(operators.BIAS_SPLIT_GELU,)),
    Rule("gated SiLU", ("Mul",), _gated_silu, emits=(operators.SWIGLU,)),
]
