"""The linear layers that make query, key and value: packed into one, or one by one."""

import dataclasses

import onnx_ir as ir

from ..block import Block, Projection, Tensor
from ..views import View
from .builder import Builder


def packed(builder: Builder, projection: Projection, dtype: ir.DataType) -> list[ir.Value]:
    """Weights and bias. onnxruntime joins them as it loads the model, so the file keeps its own."""
    biases = [
        bias or View.of(builder.constant([0], dtype), (1,)).expand(weights.shape[1:])
        for bias, weights in zip(projection.biases, projection.weights, strict=True)
    ]
    parts = ([builder.view(view) for view in views] for views in (projection.weights, biases))
    return [builder.op("Concat", *each, axis=-1) if len(each) > 1 else each[0] for each in parts]


def carried_out(builder: Builder, block: Block) -> Block:
    """`block` with query, key and value made in this branch, so that other branches skip them."""
    assert block.projection is not None
    source, width = builder.view(block.projection.source), block.heads * block.head_size
    outputs = []
    for weights, bias in zip(block.projection.weights, block.projection.biases, strict=True):
        product = builder.op("MatMul", source, builder.shared.view(weights))
        outputs.append(builder.op("Add", product, builder.shared.view(bias)) if bias else product)
    if len(outputs) == 1:
        assert isinstance(width, int)
        outputs = [builder.slice(outputs[0], 2, at * width, (at + 1) * width) for at in range(3)]
    shape = block.query.view.shape
    query, key, value = (Tensor(View.by_head(each, shape), block.dtype) for each in outputs)
    return dataclasses.replace(block, query=query, key=key, value=value)
