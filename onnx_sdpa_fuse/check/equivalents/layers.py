"""Biases and gates."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    operand,
    operands,
)


def bias_add(builder: Builder, node: ir.Node) -> list[ir.Value]:
    x, bias, skip = operands(node)
    return [builder.op("Add", builder.op("Add", x, bias), skip)]


def _halves(builder: Builder, rows: ir.Value) -> list[ir.Value]:
    pairs = builder.op("Reshape", rows, builder.shape((0, 0, 2, -1)))
    return [builder.op("Gather", pairs, builder.scalar(each), axis=2) for each in (0, 1)]


def bias_split_gelu(builder: Builder, node: ir.Node) -> list[ir.Value]:
    up, gate = _halves(builder, builder.op("Add", *operands(node)))
    return [builder.op("Mul", up, builder.call(operators.GELU, gate))]


def swiglu(builder: Builder, node: ir.Node) -> list[ir.Value]:
    gate, up = _halves(builder, operand(node))
    alpha = attribute(node, "activation_alpha")
    return [builder.op("Mul", builder.call(operators.QUICK_GELU, gate, alpha=alpha), up)]
