"""What an expert computes: a layer, an activation that may be gated, and a second layer."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands, optional_input
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Activation, Layer, Network
from onnx_sdpa_fuse.passes.layers.experts.rows import (
    kept_channels,
    maker,
    origin,
    paired,
    without_number,
)

# Returns the layer whose result a value is. Each spelling of experts has its own.
LayerReader: TypeAlias = Callable[[ir.Value], Layer]
_DEFAULT_SLOPE = 1.702  # Of QuickGelu.


def network_behind(result: ir.Value, layer_behind: LayerReader, facts: Facts) -> Network:
    second = layer_behind(result)
    if product := maker(second.source, facts, "Mul"):
        activation, inputs = _gated(product, facts)
    else:
        activation, inputs = _plain(second.source, facts)
    first = tuple(_part_behind(each, layer_behind, facts) for each in inputs)
    sources = {origin(layer.source, facts) for layer in first}
    if len(sources) != 1 or {layer.inputs for layer in first} != {len(second.outputs)}:
        raise UnprovenError("its experts do not map each token to one of the same width")
    if {len(layer.outputs) for layer in first} != {second.inputs}:
        raise UnprovenError("its layers differ in width")
    return Network(first, activation, second)


def _plain(value: ir.Value, facts: Facts) -> tuple[Activation, list[ir.Value]]:
    node = maker(value, facts, "Relu", operators.QUICK_GELU, *operators.GELUS)
    if node is None or len(operands(node)) != 1:
        raise UnprovenError("its experts have no ReLU, SiLU or GELU between two layers")
    if kind(node) == "Relu":
        name = "relu"
    elif kind(node) == operators.QUICK_GELU and attribute(node, "alpha") == 1:
        name = "silu"
    elif kind(node) == operators.FAST_GELU or attribute(node, "approximate") == "tanh":
        name = "gelu"
    else:
        raise UnprovenError("MoE has only the GELU that is approximated by a tanh")
    return Activation(name), operands(node)


def _gated(product: ir.Node, facts: Facts) -> tuple[Activation, list[ir.Value]]:
    factors = paired(product, facts)
    silus = [node for each in factors if (node := maker(each, facts, operators.QUICK_GELU))]
    if len(silus) != 1:
        raise UnprovenError("its experts are not gated by a SiLU")
    (other,) = (each for each in factors if not maker(each, facts, operators.QUICK_GELU))
    other, shift = without_number(other, "Add", facts)
    gate, above = without_limits(operand(silus[0]), facts)
    up, around = without_limits(other, facts)
    limit = above[1]
    cut_off = ((None, limit), (-limit, limit)) if limit and limit > 0 else ((None, None),) * 2
    if (above, around) != cut_off:
        raise UnprovenError("its gate and its other factor are not cut off alike")
    slope = float(attribute(silus[0], "alpha", _DEFAULT_SLOPE))
    return Activation("swiglu", slope, shift or 0.0, limit), [gate, up]


def without_limits(value: ir.Value, facts: Facts) -> tuple[ir.Value, tuple[float | None, ...]]:
    """Read `value` as an earlier one that is clipped to a lowest and a highest number."""
    if (node := maker(value, facts, "Clip")) is None:
        return value, (None, None)
    given = [optional_input(node, each) for each in (1, 2)]
    limits = tuple(None if each is None else facts.number(each) for each in given)
    if node.attributes or limits.count(None) != given.count(None):
        raise UnprovenError("its limits are not fixed")
    return operand(node), limits


def _part_behind(value: ir.Value, layer_behind: LayerReader, facts: Facts) -> Layer:
    """Return a layer, or those of its outputs that a Split or a Slice keeps."""
    if (cut := maker(value, facts, "Split", "Slice")) is None:
        return layer_behind(value)
    whole = layer_behind(operand(cut))
    if facts.shape(operand(cut))[-1] != len(whole.outputs):
        raise UnprovenError("its gate is no part of a layer's outputs")
    return whole._replace(outputs=kept_channels(cut, origin(value, facts), facts))
