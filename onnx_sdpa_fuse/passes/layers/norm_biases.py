"""The biases of the linear layers after a LayerNorm, moved into their weights.

The normalised channels of a token sum to zero. So if the norm only adds one number to all of them,
their sum is a known constant, and a term that is equal in every row of the weights acts as a bias.
The norm's own gain and shift move into the weights too.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import (
    Linear,
    added_bias,
    is_linear_result,
    linear_behind,
    vector_of,
)
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    is_private,
    is_used,
    kind,
    operand,
    operands,
    readers,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic.views import View, base_value

_TITLE = "biases in the weights"
# Small beside normalised values, so that in float16 it costs them no digit.
_SHIFT = 0.25
# With fewer channels, a bias would drown the weights that carry it.
_FEWEST_CHANNELS = 256


def _layers_after(value: ir.Value, facts: Facts) -> list[Linear]:
    """Return the linear layers that read `value`; none if anything else reads it too."""
    layers = []
    for node in readers(value):
        result = node.outputs[0]
        if not is_linear_result(result, facts):
            return []
        if is_private(result) and added_bias(readers(result)[0].outputs[0], facts):
            result = readers(result)[0].outputs[0]
        if result.graph is not value.graph:
            return []
        layers.append(linear_behind(result, facts))
    return [] if value.is_graph_output() else layers


def _needs_an_add(layer: Linear) -> bool:
    """A GELU takes its bias at no cost."""
    after = {kind(node) for node in readers(layer.values[-1])}
    return layer.bias is not None and not after & operators.GELUS


def _biases_after_norm(site: Site) -> Match | None:
    facts, norm = site.facts, site.node
    layers = _layers_after(site.result, facts)
    if facts.dtype(site.result) != FLOAT or not any(map(_needs_an_add, layers)):
        return None
    *rows, width = facts.shape(site.result)
    if facts.axis(norm, -1) != len(rows) or any(map(is_used, norm.outputs[1:])):
        raise UnprovenError("it is no plain norm of tokens")
    if not isinstance(width, int) or width < _FEWEST_CHANNELS:
        raise UnprovenError(f"it has fewer than {_FEWEST_CHANNELS} channels")
    if not all(is_private(base_value(trace(base_value(e.weights), facts).view)) for e in layers):
        raise UnprovenError("other layers share the weights after it")
    gain, *shift = (vector_of(each, width, facts) for each in operands(norm)[1:])

    def emit(builder: Builder) -> list[ir.Value]:
        plain = (builder.constant(np.full(width, each)) for each in (1, _SHIFT))
        normed = builder.op("LayerNormalization", operand(norm), *plain, **settings_of(norm))
        source = View.of(normed, (*rows, width))
        return [
            dataclasses.replace(
                layer, source=source, weights=_weights(builder, layer, gain, shift), bias=None
            ).emit(builder)
            for layer in layers
        ]

    absorbed = [site.result, *(value for layer in layers for value in layer.values)]
    return Match(_TITLE, "MatMul", [layer.values[-1] for layer in layers], emit, absorbed)


def _weights(builder: Builder, layer: Linear, gain: View, shift: list[View]) -> View:
    (width,), original = gain.shape, builder.view(layer.weights)
    assert isinstance(width, int)
    scaled = builder.op("Mul", original, builder.view(gain.reshape((width, 1))))
    # Without their mean, the weights ignore the norm's new shift.
    term = builder.op("Neg", builder.along("ReduceMean", scaled, 0))
    biases = [builder.op("MatMul", builder.view(each), original) for each in shift]
    biases += [builder.view(layer.bias)] if layer.bias else []
    for bias in biases:
        term = builder.op("Add", term, builder.op("Div", bias, builder.constant(width * _SHIFT)))
    return View.of(builder.op("Add", scaled, term), layer.weights.shape)


RULES = [Rule(_TITLE, ("LayerNormalization",), _biases_after_norm, emits=("LayerNormalization",))]
