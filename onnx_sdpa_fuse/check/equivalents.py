"""The operators that only CUDA runs, spelled so that the CPU can check the rest of the model."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    is_emitted,
    kind,
    operand,
    operands,
    opset_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64


def cuda_operators(model: ir.Model) -> list[str]:
    """Name the operators in `model` that the CPU lacks, and that this tool can emit."""
    return sorted({node.op_type for node in queries.all_nodes(model) if kind(node) in EQUIVALENTS})


def needs_cuda(model: ir.Model) -> bool:
    return bool(cuda_operators(model))


def replace_cuda_operators(model: ir.Model) -> None:
    edit = Edit(model, opset_of(model))
    for node in queries.all_nodes(model):
        if kind(node) in EQUIVALENTS and is_emitted(node):
            equivalent = EQUIVALENTS[kind(node)](edit.builder(graph_of(node)), node)
            edit.replace(node.outputs[0], equivalent)
    edit.commit()


def _within_rows(builder: Builder, node: ir.Node) -> ir.Value:
    """Attention over all the tokens, with a bias that keeps each to its own row."""
    count, width = fresh(operand(node), 0), fresh(operand(node), 1)
    starts = builder.cast(operand(node, 5), INT64)
    places = builder.reshape(builder.range(count), (count,), (count, 1))
    rows = builder.sum(builder.cast(builder.op("Less", places, starts), INT64), 1)
    is_alike = builder.op("Equal", rows, builder.op("Transpose", rows))
    bias = builder.op("Where", is_alike, builder.constant(0), builder.constant(-1e30))
    tensors = (
        builder.reshape(builder.cast(each, FLOAT), (count, width), (1, count, width))
        for each in operands(node)[:3]
    )
    output = builder.call(
        operators.MULTI_HEAD,
        *(*tensors, None, None, builder.reshape(bias, (count, count), (1, 1, count, count))),
        num_heads=attribute(node, "num_heads"),
    )
    return builder.cast(
        builder.reshape(output, (1, count, width), (count, width)), node.outputs[0].dtype or FLOAT
    )


EQUIVALENTS = {operators.PACKED_MULTI_HEAD: _within_rows}
