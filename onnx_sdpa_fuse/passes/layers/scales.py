"""A stored scale after a layer, moved into the layer's weights."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import is_linear_result, linear_behind
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_private,
    kind,
    operand,
    operands,
    optional_input,
    produced_by,
    readers,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View

_TITLE = "scale in the weights"


def _scaled_branch(site: Site) -> Match | None:
    """A LayerScale, or one number, on a branch that is then added to its residual.

    Weights in 16 bits stay as they are, as a small scale would wipe out their digits.
    """
    facts = site.facts
    result, scale = sorted(operands(site.node), key=facts.constants.__contains__)
    is_branch = {kind(node) for node in readers(site.result)} == {"Add"}
    if not (is_branch and scale in facts.constants and facts.dtype(result) == FLOAT):
        return None
    if not (is_private(result) and is_linear_result(result, facts)):
        return None
    layer, shape = linear_behind(result, facts), facts.shape(result)
    *leading, count = facts.shape(scale) or (1,)
    if facts.shape(site.result) != shape or not set(leading) <= {1}:
        raise UnprovenError("the scale differs between tokens")
    if count != 1 and site.analyses.backend.device.favours_int8:
        raise UnprovenError("int8 quantisation, which is common on the CPU, would lose by it")

    def emit(builder: Builder) -> list[ir.Value]:
        factors = builder.view(facts.view(scale).reshape((count,)))

        def times(view: View) -> View:
            return View.of(builder.op("Mul", builder.view(view), factors), view.shape)

        bias = layer.bias and times(layer.bias)
        scaled = dataclasses.replace(layer, weights=times(layer.weights), bias=bias)
        return [scaled.on_rows(shape[:-1]).emit(builder)]

    return Match(_TITLE, "MatMul", [site.result], emit, layer.values)


def _batch_norm_after_convolution(site: Site) -> Match | None:
    """onnxruntime does the same as it loads, but not for a convolution with channels last."""
    facts, norm = site.facts, site.node
    conv = produced_by(operand(norm), "Conv")
    if conv is None or not is_private(operand(norm)) or facts.dtype(site.result) != FLOAT:
        return None
    if not is_inference(norm, facts):
        raise UnprovenError("it is in training, or its statistics are not stored")
    _check_has_stored_weights(conv, facts)

    def emit(builder: Builder) -> list[ir.Value]:
        return [_scaled_layer(builder, conv, *scale_and_offset(builder, norm), facts)]

    return Match(_TITLE, "Conv", [site.result], emit, [operand(norm)])


def _scale_of_channels(site: Site) -> Match | None:
    """A Mul and perhaps an Add, as the frozen batch norms of detectors and wav2vec2's norm have."""
    facts, scaled, offset = site.facts, site.result, None
    if kind(site.node) == "Add":
        scaled, offset = sorted(operands(site.node), key=facts.constants.__contains__)
    product = produced_by(scaled, "Mul")
    if product is None or facts.dtype(site.result) != FLOAT:
        return None
    result, factor = sorted(operands(product), key=facts.constants.__contains__)
    stored = [factor, offset] if offset else [factor]
    if result in facts.constants or not facts.constants.issuperset(stored):
        return None
    traced = trace(result, facts)
    layer = produced_by(traced.passed[0], "Conv", "InstanceNormalization")
    absorbed = [*traced.passed, scaled] if offset else list(traced.passed)
    if layer is None or not traced.view.is_plain or not all(map(is_private, absorbed)):
        return None
    shape, own = facts.shape(result), facts.shape(layer.outputs[0])
    if own[:2] != shape[:2]:  # Such as the groups of a group norm.
        return None
    _check_has_stored_weights(layer, facts)
    vectors = [_by_channel(each, shape, facts) for each in stored]

    def emit(builder: Builder) -> list[ir.Value]:
        factors, *offsets = map(builder.view, vectors)
        new = _scaled_layer(builder, layer, factors, next(iter(offsets), None), facts)
        return [builder.reshape(new, own, shape)]

    return Match(_TITLE, layer.op_type, [site.result], emit, absorbed)


def _check_has_stored_weights(conv: ir.Node, facts: Facts) -> None:
    is_quantised = produced_by(operand(conv, 1), "DequantizeLinear") is not None
    if is_quantised or not facts.constants.issuperset(operands(conv)[1:]):
        raise UnprovenError("the weights of its layer are quantised, or not stored")


def _by_channel(value: ir.Value, shape: Shape, facts: Facts) -> View:
    """Return a tensor that has one element for each channel of `shape`, as a vector."""
    _, width, *sides = shape
    along_channels = (width, *[1] * len(sides))
    if facts.shape(value) not in (along_channels, (1, *along_channels)):
        raise UnprovenError(f"'{value.name}' is not one number for each channel")
    return facts.view(value).reshape((width,))


def _scaled_layer(
    builder: Builder, layer: ir.Node, factor: ir.Value, offset: ir.Value | None, facts: Facts
) -> ir.Value:
    """A convolution and an instance norm both have weights and a bias for each channel."""
    width, *others = facts.shape(operand(layer, 1))
    by_filter = builder.reshape(factor, (width,), (width, *[1] * len(others)))
    weights = builder.op("Mul", operand(layer, 1), by_filter)
    if (bias := optional_input(layer, 2)) is not None:
        bias = builder.op("Mul", bias, factor)
        offset = builder.op("Add", bias, offset) if offset else bias
    return builder.op(layer.op_type, operand(layer), weights, offset, **settings_of(layer))


def is_inference(norm: ir.Node, facts: Facts) -> bool:
    """Whether a BatchNormalization applies stored statistics."""
    is_training = attribute(norm, "training_mode") or len(norm.outputs) > 1
    return not is_training and facts.constants.issuperset(operands(norm)[1:])


def scale_and_offset(builder: Builder, norm: ir.Node) -> tuple[ir.Value, ir.Value]:
    """Return what a BatchNormalization multiplies each channel by, and adds, in float32."""
    gain, shift, mean, variance = (builder.cast(each, FLOAT) for each in operands(norm)[1:])
    spread = builder.op("Add", variance, builder.constant(attribute(norm, "epsilon", 1e-5)))
    factor = builder.op("Div", gain, builder.op("Sqrt", spread))
    return factor, builder.op("Sub", shift, builder.op("Mul", mean, factor))


RULES = [
    Rule(_TITLE, ("Mul",), _scaled_branch),
    Rule(_TITLE, ("BatchNormalization",), _batch_norm_after_convolution),
    Rule(_TITLE, ("Mul", "Add"), _scale_of_channels),
]
