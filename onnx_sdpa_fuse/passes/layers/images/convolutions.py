"""A convolution between two Transposes, with its bias apart so that a later node can take it."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.computed import will_be_stored
from onnx_sdpa_fuse.graph.queries import attribute, operand, optional_input
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size

TITLE = "channels-last convolution"
_DEFAULTS = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [0, 0, 0, 0]}


def _of_an_image(site: Site) -> Match | None:
    conv = site.node
    convolve = with_channels_last(site) if site.facts.rank(operand(conv, 1)) == 4 else None
    if convolve is None:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        return [images.to_first(builder, convolve(builder, images.to_last(builder, operand(conv))))]

    return Match(TITLE, operator_for(conv, site.facts), [site.result], emit, needs_sizes=False)


def with_channels_last(site: Site) -> Callable[[Builder, ir.Value], ir.Value] | None:
    """Return the Conv of an image or a signal, for an input and a result with channels last."""
    if not site.gains_from(operators.NHWC_CONV):
        return None
    facts, conv = site.facts, site.node
    weights, bias = operand(conv, 1), optional_input(conv, 2)
    width, channels, *kernel = shape = _weights_shape(conv, facts)
    settings, is_linear = _settings(conv, facts), operator_for(conv, facts) == "MatMul"
    _check_is_packed(conv, site, is_linear=is_linear)

    def convolved(builder: Builder, image: ir.Value) -> ir.Value:
        filters = images.to_last(builder, builder.reshape(weights, facts.shape(weights), shape))
        return builder.call(operators.NHWC_CONV, image, filters, kernel_shape=kernel, **settings)

    def emit(builder: Builder, source: ir.Value) -> ir.Value:
        if is_linear:
            matrix = facts.view(weights).reshape((width, channels)).transpose((1, 0))
            result = builder.op("MatMul", source, builder.view(matrix))
        elif facts.rank(weights) == 4:
            result = convolved(builder, source)
        else:
            flat_axis = 1 if _is_a_row(conv, facts) else 2
            image = convolved(builder, builder.along("Unsqueeze", source, flat_axis))
            result = builder.along("Squeeze", image, flat_axis)
        return result if bias is None else builder.op("Add", result, bias)

    return emit


def operator_for(conv: ir.Node, facts: Facts) -> str:
    is_linear = _weights_shape(conv, facts)[2:] == (1, 1) and _settings(conv, facts) == _DEFAULTS
    return "MatMul" if is_linear else operators.NHWC_CONV


def _is_a_row(conv: ir.Node, facts: Facts) -> bool:
    """A signal counts as an image of one column, on which cuDNN is up to twice as fast.

    But its depthwise kernel is six times as fast on a row.
    """
    return attribute(conv, "group", 1) > 1 and facts.shape(operand(conv, 1))[1] == 1


def _for_two_axes(given: Sequence[Size], default: int, *, is_row: bool) -> list[Size]:
    missing = [default] * (2 - len(given))
    return [*missing, *given] if is_row else [*given, *missing]


def _weights_shape(conv: ir.Node, facts: Facts) -> Shape:
    width, channels, *kernel = facts.shape(operand(conv, 1))
    return width, channels, *_for_two_axes(kernel, 1, is_row=_is_a_row(conv, facts))


def _check_is_packed(conv: ir.Node, site: Site, *, is_linear: bool) -> None:
    """NhwcConv reads weights with their channels last only if it has packed them at load."""
    if not will_be_stored(operand(conv, 1), site.analyses.model):
        raise UnprovenError("its weights are computed, or very few")
    # In a session that packs nothing, every other shape is an error and not a wrong result.
    if not is_linear and len(set(_weights_shape(conv, site.facts)[1:])) == 1:
        raise UnprovenError("its weights have the same shape in both orders")


def _settings(conv: ir.Node, facts: Facts) -> dict[str, object]:
    pads = list(attribute(conv, "pads", ()))
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") or before != after:
        raise UnprovenError("its padding may differ between opposite sides")
    is_row = _is_a_row(conv, facts)
    return {
        "group": attribute(conv, "group", 1),
        "strides": _for_two_axes(attribute(conv, "strides", ()), 1, is_row=is_row),
        "dilations": _for_two_axes(attribute(conv, "dilations", ()), 1, is_row=is_row),
        "pads": _for_two_axes(before, 0, is_row=is_row) * 2,
    }


RULES = [Rule(TITLE, ("Conv",), _of_an_image, emits=(operators.NHWC_CONV,))]
