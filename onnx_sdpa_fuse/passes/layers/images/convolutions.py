"""A convolution between two Transposes, with its bias apart so that a later node can take it."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.computed import will_be_stored
from onnx_sdpa_fuse.graph.queries import attribute, operand, optional_input
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

_TITLE = "channels-last convolution"
_DEFAULTS = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [0, 0, 0, 0]}


def _convolution(site: Site) -> Match | None:
    """Only images gain. A convolution along one axis is as fast with its channels first."""
    facts, conv = site.facts, site.node
    source, weights, bias = operand(conv), operand(conv, 1), optional_input(conv, 2)
    if facts.rank(weights) != 4 or not site.gains_from(operators.NHWC_CONV):
        return None
    width, channels, *kernel = facts.shape(weights)
    settings = _settings(conv)
    is_linear = kernel == [1, 1] and settings == _DEFAULTS
    _check_is_packed(weights, site, is_linear=is_linear)

    def emit(builder: Builder) -> list[ir.Value]:
        image = images.to_last(builder, source)
        if is_linear:
            matrix = facts.view(weights).reshape((width, channels)).transpose((1, 0))
            result = builder.op("MatMul", image, builder.view(matrix))
        else:
            moved = images.to_last(builder, weights)
            result = builder.call(
                operators.NHWC_CONV, image, moved, kernel_shape=kernel, **settings
            )
        if bias is not None:
            result = builder.op("Add", result, bias)
        return [images.to_first(builder, result)]

    operator = "MatMul" if is_linear else operators.NHWC_CONV
    return Match(_TITLE, operator, [site.result], emit, needs_sizes=False)


def _check_is_packed(weights: ir.Value, site: Site, *, is_linear: bool) -> None:
    """NhwcConv reads weights with their channels last only if it has packed them at load."""
    if not will_be_stored(weights, site.analyses.model):
        raise UnprovenError("its weights are computed, or very few")
    # In a session that packs nothing, every other shape is an error and not a wrong result.
    if not is_linear and len(set(site.facts.shape(weights)[1:])) == 1:
        raise UnprovenError("its weights have the same shape in both orders")


def _settings(conv: ir.Node) -> dict[str, object]:
    pads = list(attribute(conv, "pads", _DEFAULTS["pads"]))
    is_explicit = attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not is_explicit or pads[:2] != pads[2:]:
        raise UnprovenError("its padding may differ between opposite sides")
    return {
        "group": attribute(conv, "group", 1),
        "strides": list(attribute(conv, "strides", (1, 1))),
        "dilations": list(attribute(conv, "dilations", (1, 1))),
        "pads": pads,
    }


RULES = [Rule(_TITLE, ("Conv",), _convolution, emits=(operators.NHWC_CONV,))]
