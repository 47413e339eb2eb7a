"""Sliding windows. The original's counts padding, which a shared cache does not hold."""

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.passes.cache.fill import Reading, numbers, real_before
from onnx_sdpa_fuse.tokens.layout import Tokens


def first_visible(builder: Builder, reading: Reading, columns: ir.Value, window: int) -> ir.Value:
    """Return [batch, length]: the first slot that each new token sees in the original."""
    first = builder.op("Sub", columns, builder.constant(window - 1, INT64))
    first = builder.op("Max", first, builder.constant(0, INT64))
    return builder.op("Gather", real_before(builder, reading), first, axis=1)


def hiding_bias(
    builder: Builder,
    first: ir.Value,
    reading: Reading,
    tokens: Tokens,
    dtype: ir.DataType,
) -> ir.Value:
    """Return [batch, 1, length, width], which hides the slots before the `first` of each token."""
    first = builder.op("Reshape", first, builder.shape((tokens.batch, 1, tokens.length, 1)))
    is_hidden = builder.op("Less", numbers(builder, 0, reading.width), first)
    lowest, zero = (builder.constant(each, dtype) for each in (dtype.min, 0))
    return builder.op("Where", is_hidden, lowest, zero)
