"""Biases, gates and short convolutions."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.shape_rules import ENDLESS
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    operand,
    operands,
    optional_input,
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


def convolution_on_any_state(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """The tokens have their channels last. The state has them first, and may be longer."""
    x, weights, kept = operand(node), operand(node, 1), attribute(node, "state_length")
    (past,) = builder.split(operand(node, 3), 2, [kept])  # Fails on any other length.
    joined = builder.op("Concat", past, builder.op("Transpose", x, perm=(0, 2, 1)), axis=2)
    settings = {name: attribute(node, name) for name in ("activation", "dilation")}
    whole = builder.call(
        operators.CAUSAL_CONV, joined, weights, optional_input(node, 2), outputs=2, **settings
    )
    result = builder.op("Transpose", builder.slice(whole, 2, kept, ENDLESS), perm=(0, 2, 1))
    return [result, builder.slice(joined, 2, -kept, ENDLESS)]
