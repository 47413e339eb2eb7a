"""The operands of a block, cut into the chunks that `plan/chunks.py` describes."""

import dataclasses

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, INT64
from onnx_sdpa_fuse.routes.chunks import as_chunks, chunking
from onnx_sdpa_fuse.routes.plan import MaskForm
from onnx_sdpa_fuse.symbolic.views import View


def cut(builder: Builder, block: Block, form: MaskForm, lengths: ir.Value | None) -> Block:
    assert block.mask.reach is not None
    chunks, (before, after) = chunking(block), dataclasses.astuple(block.mask.reach)
    rounded = chunks.per_row * chunks.queries
    query = View.of(
        builder.rows(block.query.view), (block.batch, block.queries, block.heads * block.head_size)
    )
    query = builder.padded(query, 1, rounded - block.queries, block.query.dtype)
    starts = builder.op("Range", *map(builder.scalar, (0, rounded, chunks.queries)))
    offsets = np.arange(chunks.keys) - before
    places = builder.op(
        "Add",
        builder.reshape(starts, (chunks.per_row,), (chunks.per_row, 1, 1)),
        builder.constant(offsets, INT64),
    )
    is_inside = _is_below(builder, places, builder.on_device(block.keys))
    picks = builder.op("Where", is_inside, places, builder.constant(0, INT64))
    if lengths is not None:
        is_inside = _is_below(
            builder, places, builder.op("Reshape", lengths, builder.shape((-1, 1, 1, 1)))
        )
    distances = offsets - np.arange(chunks.queries)[:, None]
    in_reach = builder.constant((-before <= distances) & (distances <= after), BOOL)
    shape = (block.batch, chunks.per_row, chunks.queries, chunks.keys)
    visible = builder.op("And", is_inside, in_reach)
    visible = visible if lengths else builder.view(View.of(visible, shape[1:]).expand(shape))
    keys = (
        builder.op("Gather", builder.rows(each.view), picks, axis=1)
        for each in (block.key, block.value)
    )
    widths = [each.view.shape[1] * each.view.shape[3] for each in map(block.operand, OPERANDS)]
    shapes = [
        (-1, chunks.queries, widths[0]),
        *((-1, chunks.keys, each) for each in widths[1:]),
        (-1, 1, *shape[2:]),
    ]
    values = zip((builder.view(query), *keys, visible), shapes, strict=True)
    return as_chunks(
        block, form, [builder.op("Reshape", v, builder.shape(each)) for v, each in values]
    )


def _is_below(builder: Builder, places: ir.Value, ends: ir.Value) -> ir.Value:
    is_not_negative = builder.op("Greater", places, builder.constant(-1, INT64))
    return builder.op("And", is_not_negative, builder.op("Less", places, ends))


def rejoined(builder: Builder, block: Block, output: View) -> View:
    """The output of the chunks as that of `block`."""
    chunks, width = chunking(block), block.heads * block.value_size
    rows = builder.op("Reshape", builder.rows(output), builder.shape((block.batch, -1, width)))
    if chunks.per_row * chunks.queries != block.queries:
        rows = builder.slice(rows, 1, 0, block.queries)
    return View.by_head(rows, (*block.shape[:3], block.value_size))
