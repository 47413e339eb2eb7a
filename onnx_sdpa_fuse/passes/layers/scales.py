"""A stored scale after a layer, moved into the layer's weights."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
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
        return [_scaled_convolution(builder, conv, *scale_and_offset(builder, norm), facts)]

    return Match(_TITLE, "Conv", [site.result], emit, [operand(norm)])


def _frozen_batch_norm(site: Site) -> Match | None:
    """The same as a Mul and an Add, as in the backbones of DETR and other detectors."""
    facts = site.facts
    scaled, offset = sorted(operands(site.node), key=facts.constants.__contains__)
    product = produced_by(scaled, "Mul")
    if product is None or not is_private(scaled) or facts.dtype(site.result) != FLOAT:
        return None
    result, factor = sorted(operands(product), key=facts.constants.__contains__)
    conv = produced_by(result, "Conv")
    if conv is None or not is_private(result) or not facts.constants.issuperset((factor, offset)):
        return None
    _check_has_stored_weights(conv, facts)
    vectors = [_by_filter(each, conv, facts) for each in (factor, offset)]

    def emit(builder: Builder) -> list[ir.Value]:
        factors, offsets = map(builder.view, vectors)
        return [_scaled_convolution(builder, conv, factors, offsets, facts)]

    return Match(_TITLE, "Conv", [site.result], emit, [result, scaled])


def _check_has_stored_weights(conv: ir.Node, facts: Facts) -> None:
    is_quantised = produced_by(operand(conv, 1), "DequantizeLinear") is not None
    if is_quantised or not facts.constants.issuperset(operands(conv)[1:]):
        raise UnprovenError("the weights of its convolution are quantised, or not stored")


def _by_filter(value: ir.Value, conv: ir.Node, facts: Facts) -> View:
    """Return a tensor that has one element for each channel of the result, as a vector."""
    width, _, *kernel = facts.shape(operand(conv, 1))
    along_channels = (width, *[1] * len(kernel))
    if facts.shape(value) not in (along_channels, (1, *along_channels)):
        raise UnprovenError(f"'{value.name}' is not one number for each channel")
    return facts.view(value).reshape((width,))


def _scaled_convolution(
    builder: Builder, conv: ir.Node, factor: ir.Value, offset: ir.Value, facts: Facts
) -> ir.Value:
    width, *others = facts.shape(operand(conv, 1))
    by_filter = builder.reshape(factor, (width,), (width, *[1] * len(others)))
    weights = builder.op("Mul", operand(conv, 1), by_filter)
    if (bias := optional_input(conv, 2)) is not None:
        offset = builder.op("Add", builder.op("Mul", bias, factor), offset)
    return builder.op("Conv", operand(conv), weights, offset, **settings_of(conv))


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
    Rule(_TITLE, ("Add",), _frozen_batch_norm),
]
