"""Respell the plain nodes that an old release of onnxruntime, or a device, runs badly."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.releases import (
    FLATTENING_SOFTMAX,
    HALF_EXTREMES,
    INFINITE_ROOT,
    TINY_EPSILON,
    UNSHIFTED_NORM,
)
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_used,
    kind,
    operand,
    operands,
    produced_by,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT32, INT64
from onnx_sdpa_fuse.precisions import HALF, SHORT_TYPES
from onnx_sdpa_fuse.rewriting.analyses import Analyses

Respelling: TypeAlias = Callable[[Builder, ir.Node], ir.Value]
_ONE_AXIS_OPSET = 13
_ROTARIES = (operators.ROTARY, "RotaryEmbedding")
_SMALLEST_EPSILON = 2.5e-10  # The inverse of its root just fits into float16.


def workarounds(analyses: Analyses) -> dict[ir.Node, Respelling]:
    found: dict[ir.Node, Respelling] = {}
    if not analyses.backend.has_feature(HALF_EXTREMES):
        found |= {
            node: _widened for node in _of_widened_types(analyses) if kind(node) in ("Min", "Max")
        }
    for feature, is_faulty, respell in (
        (INFINITE_ROOT, _is_root_of_bias, _keeping_infinity),
        (UNSHIFTED_NORM, _is_unshifted_norm, _shifted_by_zero),
    ):
        if not analyses.backend.has_feature(feature):
            found |= dict.fromkeys(filter(is_faulty, queries.all_nodes(analyses.model)), respell)
    if not analyses.backend.has_feature(FLATTENING_SOFTMAX) and analyses.opset < _ONE_AXIS_OPSET:
        found |= {e: _flattened for e in analyses.nodes if _may_cover_several_axes(e, analyses)}
    if analyses.backend.device.provider.mixes_up_ands:
        for graph, facts in analyses.facts.items():
            found |= {node: _compared for node in graph if _is_broadcast_and(node, facts)}
    if not analyses.backend.device.provider.has_int64:
        found |= {e: _counted_on_the_device for e in analyses.nodes if _numbers_tokens(e)}
    return found


def _is_broadcast_and(node: ir.Node, facts: Facts) -> bool:
    if kind(node) != "And":
        return False
    shapes = [facts.shape(each) for each in operands(node) if facts.has_shape(each)]
    has_scalar = any(shape in ((), (1,)) for shape in shapes)
    return not has_scalar and not (len(shapes) == 2 and shapes[0] == shapes[1])


def _compared(builder: Builder, node: ir.Node) -> ir.Value:
    return builder.and_by_comparison(*operands(node))


def _numbers_tokens(node: ir.Node) -> bool:
    """Whether `node` gives a rotary embedding the row of each token: 0, 1, 2 and so on."""
    is_shaped = kind(node) in ("Reshape", "Expand") and queries.is_new(node)
    readers = queries.readers(node.outputs[0])
    is_positions = bool(readers) and all(kind(each) in _ROTARIES for each in readers)
    return is_shaped and is_positions and _range_behind(node) is not None


def _range_behind(node: ir.Node) -> ir.Node | None:
    source = produced_by(operand(node), "Range", "Reshape")
    return source if source is None or kind(source) == "Range" else _range_behind(source)


def _counted_on_the_device(builder: Builder, node: ir.Node) -> ir.Value:
    """In int64 the host would count, and each copy to the device costs as much as ten nodes."""

    def narrow(each: ir.Node) -> ir.Value:
        first, *others = operands(each)
        if kind(each) == "Range":
            return builder.op("Range", *(builder.cast(e, INT32) for e in operands(each)))
        source = first.producer()
        assert source is not None
        return builder.op(each.op_type, narrow(source), *others, **settings_of(each))

    return builder.cast(narrow(node), INT64)


def tiny_epsilons(analyses: Analyses) -> dict[ir.Node, float]:
    """Return a larger epsilon for each norm whose inverse deviation could overflow its type."""
    options = analyses.options
    if analyses.backend.has_feature(TINY_EPSILON) or not (options.fuses_layers or options.float16):
        return {}
    return {
        node: _SMALLEST_EPSILON
        for graph, facts in analyses.facts.items()
        for node in graph
        if kind(node) in operators.NORMS | operators.SKIP_NORMS
        if facts.dtype(operand(node)) in SHORT_TYPES
        if attribute(node, "epsilon", _default_epsilon(node)) < 1 / HALF.largest**2
    }


def _default_epsilon(norm: ir.Node) -> float:
    return 1e-12 if kind(norm) in operators.SKIP_NORMS else 1e-5


def _may_cover_several_axes(node: ir.Node, analyses: Analyses) -> bool:
    if kind(node) != "Softmax" or (axis := attribute(node, "axis", 1)) == -1:
        return False
    facts = analyses.main_facts
    return not facts.has_shape(operand(node)) or axis != facts.rank(operand(node)) - 1


def _flattened(builder: Builder, node: ir.Node) -> ir.Value:
    rows = builder.op("Flatten", operand(node), axis=attribute(node, "axis", 1))
    weights = builder.op("Softmax", rows, axis=-1)
    return builder.op("Reshape", weights, builder.op("Shape", operand(node)))


def _of_widened_types(analyses: Analyses) -> list[ir.Node]:
    return [
        node
        for graph, facts in analyses.facts.items()
        for node in graph
        if facts.dtype(node.outputs[0]) in HOST.widened
    ]


def _widened(builder: Builder, node: ir.Node) -> ir.Value:
    inputs = (builder.cast(value, FLOAT) for value in operands(node))
    return builder.cast(builder.op(node.op_type, *inputs), HALF.dtype)


def _is_root_of_bias(node: ir.Node) -> bool:
    """Of the roots that this tool adds, only that of a bias's magnitude can meet infinity."""
    is_root = kind(node) == "Sqrt" and queries.is_new(node)
    return is_root and produced_by(operand(node), "Abs") is not None


def _keeping_infinity(builder: Builder, node: ir.Node) -> ir.Value:
    value = operand(node)
    is_finite = builder.op("Less", value, builder.constant(float("inf")))
    return builder.op("Where", is_finite, builder.op("Sqrt", value), value)


def _is_unshifted_norm(node: ir.Node) -> bool:
    is_plain = kind(node) == "LayerNormalization" and not any(map(is_used, node.outputs[1:]))
    return is_plain and len(operands(node)) == 2


def _shifted_by_zero(builder: Builder, node: ir.Node) -> ir.Value:
    value, gain = operands(node)
    return builder.op(node.op_type, value, gain, builder.op("Sub", gain, gain), **settings_of(node))
