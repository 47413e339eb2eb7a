"""Respell the plain nodes that an old release of onnxruntime gets wrong."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.releases import HALF_EXTREMES, INFINITE_ROOT, UNSHIFTED_NORM
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    is_used,
    kind,
    operand,
    operands,
    produced_by,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.rewriting.analyses import Analyses

Respelling: TypeAlias = Callable[[Builder, ir.Node], ir.Value]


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
    return found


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
