"""For the CPU: a Loop that attends within one row after the other, each at its own length.

A turn of the Loop costs as much as attention on some forty tokens, so short rows share one.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import Kernel
from onnx_sdpa_fuse.backends.releases import FULL_MULTI_HEAD
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import name_of
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens, with_every_head
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.region import TokenRegion

OPERATOR = operators.MULTI_HEAD
OPSET = 13  # The first whose Loop carries a sequence.
_PLACES_IN_A_TURN = 128  # With the padding.


def serves(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    if analyses.backend.device.guard_waits:
        return False
    if not (analyses.options.guards and analyses.backend.has_feature(FULL_MULTI_HEAD)):
        return False
    is_plain = block.mask.padding is not None and block.mask.band in (Band(), Band(0))
    return is_plain and block.dtype == FLOAT


def kernel(block: Block) -> Kernel:
    return Kernel.of("math", "math")


def emit(real: RealTokens, block: Block, tensors: Sequence[View]) -> ir.Value:
    builder, batch, width = real.builder, real.padded.batch, block.heads * block.head_size
    step = sizes.derive("floor", _PLACES_IN_A_TURN, real.padded.length + 1) + 1
    turns = sizes.derive("floor", batch + step - 1, step)
    operands = [
        builder.view(with_every_head(each, block.heads).reshape((1, real.count, width)))
        for each in tensors
    ]
    body = _body(real, block, operands, step)
    parts = builder.op("Loop", builder.scalar(turns), None, builder.op("SequenceEmpty"), body=body)
    joined = builder.op("ConcatFromSequence", parts, axis=1)
    return builder.op("Reshape", joined, builder.shape((real.count, width)))


def _body(real: RealTokens, block: Block, operands: Sequence[ir.Value], step: Size) -> ir.Graph:
    outer = real.builder
    inner, names = Builder(outer.opset, outer.names), outer.names
    turn, goes_on = ir.val(names("turn"), INT64, []), ir.val(names("goes_on"), BOOL, [])
    parts = ir.Value(name=names("parts"), type=ir.SequenceType(ir.TensorType(FLOAT)))
    first = inner.op("Mul", turn, outer.shape((step,)))
    last, batch = inner.op("Add", first, outer.shape((step,))), outer.shape((real.padded.batch,))
    last = inner.op("Where", inner.op("Less", last, batch), last, batch)
    start, stop = (inner.op("Gather", outer.cast(real.bounds, INT64), e) for e in (first, last))

    def own(value: ir.Value, axis: int) -> ir.Value:
        return inner.op("Slice", value, start, stop, inner.shape((axis,)))

    output = inner.call(
        OPERATOR,
        *(own(each, 1) for each in operands),
        None,
        None,
        _bias(inner, own(real.rows, 0), own(real.order.forth, 0), block),
        num_heads=block.heads,
        scale=block.scale,
    )
    inner.nodes[-1].name = f"{name_of(block.node)}/{inner.nodes[-1].name}"
    results = [inner.op("Identity", goes_on), inner.op("SequenceInsert", parts, output)]
    output.dtype, results[0].dtype, results[1].type = FLOAT, BOOL, parts.type
    return ir.Graph([turn, goes_on, parts], results, nodes=inner.nodes, name=names("rows"))


def _bias(builder: Builder, rows: ir.Value, places: ir.Value, block: Block) -> ir.Value:
    """Keep each token to its own row, and if the block is causal, to the tokens up to itself."""

    def by_query(value: ir.Value) -> ir.Value:
        return builder.op("Reshape", value, builder.shape((1, 1, -1, 1)))

    is_hidden = builder.op("Not", builder.op("Equal", by_query(rows), rows))
    if block.mask.band != Band():
        is_hidden = builder.op("Or", is_hidden, builder.op("Less", by_query(places), places))
    return builder.op("Where", is_hidden, builder.constant(-math.inf), builder.constant(0))
