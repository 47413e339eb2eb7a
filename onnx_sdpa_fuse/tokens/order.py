"""The nodes that move tokens. Indices count all the tokens of a batch, row by row."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import attribute, data_sources, kind, operand, produced_by
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INDEX_TYPES, INT64, stored_array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.layout import TokenLayout, Tokens
from onnx_sdpa_fuse.tokens.region import TokenRegion

# The doc strings of the Gathers that move tokens. They are for people: `move_of` reads structure.
SORTS, DROPS, RESTORES = "moves real tokens to the front", "drops padding", "restores the tokens"


class Order(NamedTuple):
    """Two vectors of indices: into the original tokens, and into the moved ones."""

    forth: ir.Value
    back: ir.Value


def holds(builder: Builder, token_mask: TokenMask, number: int) -> ir.Value:
    """Return booleans that say where the mask holds `number`, which is 0 or 1."""
    view, dtype = token_mask.tensor.view, token_mask.tensor.dtype
    if dtype == BOOL:
        return builder.view(view) if number else builder.op("Not", builder.view(view))
    return builder.op("Equal", builder.converted(view, dtype, FLOAT), builder.constant(number))


def flags(builder: Builder, token_mask: TokenMask, tokens: Tokens) -> ir.Value:
    """Return [batch, length] with 0 at padding and 1 elsewhere. A mask of another size fails."""
    real = builder.cast(differs(builder, token_mask, 1 - token_mask.visible), INT64)
    return builder.op("Reshape", real, builder.shape((tokens.batch, tokens.length)))


def differs(builder: Builder, token_mask: TokenMask, number: int) -> ir.Value:
    if token_mask.tensor.dtype == BOOL:
        return holds(builder, token_mask, 1 - number)
    return builder.op("Not", holds(builder, token_mask, number))


def holds_other_numbers(builder: Builder, token_mask: TokenMask) -> ir.Value | None:
    """Return a scalar that is true if the mask holds anything but 0 and 1; None if it cannot."""
    if token_mask.tensor.dtype == BOOL:
        return None
    others = builder.op("And", *(differs(builder, token_mask, number) for number in (0, 1)))
    return builder.op("Greater", builder.sum(builder.cast(others, FLOAT)), builder.constant(0))


def spoiled_if(
    builder: Builder, is_wrong: ir.Value, rows: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """Return `rows`, or NaN in their place: on CUDA, no node fails on account of its data.

    Integers, such as the ids of the likeliest tokens, become -1.
    """
    if dtype.is_floating_point() or dtype in INDEX_TYPES:
        mark = -1 if dtype in INDEX_TYPES else math.nan
        return builder.op("Where", is_wrong, builder.constant(mark, dtype), rows)
    if not dtype.is_integer():
        return rows
    # Where has no kernel for most other integers.
    return builder.cast(spoiled_if(builder, is_wrong, builder.cast(rows, INT64), INT64), dtype)


def may_be_spoiled(value: ir.Value) -> bool:
    """Whether `spoiled_if` gives `value`, which is of floats."""
    node = produced_by(value, "Where")
    mark = stored_array(operand(node, 1), 1) if node else None
    return mark is not None and math.isnan(mark.sum())


def real_first(builder: Builder, real: ir.Value, tokens: Tokens) -> Order:
    """Each row's real tokens go to its front, and keep their order."""
    shape = (tokens.batch, tokens.length)
    one = builder.constant(1, INT64)
    every = builder.range(tokens.count)
    own = builder.reshape(every, (tokens.count,), shape)
    # A real token passes the padding before it, and padding passes the real tokens after it.
    padding_before = builder.op("CumSum", builder.op("Sub", one, real), one)
    real_after = builder.op("CumSum", real, one, reverse=1)
    ahead, behind = builder.op("Sub", own, padding_before), builder.op("Add", own, real_after)
    back = builder.op("Where", builder.cast(real, BOOL), ahead, behind)
    back = builder.reshape(back, shape, (tokens.count,))
    return Order(builder.op("ScatterElements", every, back, every), back)


def by_token(builder: Builder, layout: TokenLayout, tokens: Tokens) -> ir.Value:
    """[tokens, the rest]"""
    first = tokens.first(layout).apply(layout.view)
    return builder.view(first.reshape((tokens.count, first.shape[2])))


def laid_out(builder: Builder, rows: ir.Value, like: TokenLayout, tokens: Tokens) -> ir.Value:
    """The inverse of `by_token`."""
    first = tokens.first(like)
    return builder.view(first.undo(View.of(rows, (tokens.count, first.shape[2])), like.view.shape))


def picked(builder: Builder, rows: ir.Value, indices: ir.Value, mark: str) -> ir.Value:
    value = builder.op("Gather", rows, indices)
    if node := value.producer():
        node.doc_string = mark
    return value


def move_of(node: ir.Node) -> str | None:
    """Return `SORTS`, `DROPS` or `RESTORES` for a Gather with which this tool moves tokens."""
    indices = operand(node, 1) if kind(node) == "Gather" and not node.attributes else None
    source = indices.producer() if indices else None
    if indices is None or source is None:
        return None
    if _inverts_an_order(source):
        return SORTS
    if any(map(_inverts_an_order, indices.consumers())):
        return RESTORES
    flat = operand(source).producer() if kind(source) == "Reshape" else source
    if flat and kind(flat) == "NonZero":
        flags = walk([operand(flat)], lambda each: data_sources(each, ("Reshape",)))
        is_counted = any(kind(each) == "CumSum" for value in flags for each in value.consumers())
        return DROPS if is_counted else None
    starts = produced_by(operand(flat), "CumSum") if flat and kind(flat) == "Add" else None
    return RESTORES if starts and attribute(starts, "exclusive") else None


def _inverts_an_order(node: ir.Node) -> bool:
    return kind(node) == "ScatterElements" and node.inputs[0] is node.inputs[2]


def moved(builder: Builder, layout: TokenLayout, tokens: Tokens, order: Order) -> ir.Value:
    rows = picked(builder, by_token(builder, layout, tokens), order.forth, SORTS)
    return laid_out(builder, rows, layout, tokens)


def with_moved_positions(
    builder: Builder, block: Block, region: TokenRegion, order: Order
) -> Block:
    """An operator that rotates reads the positions past the node at which they enter."""
    entry = region.entries.get((block.rotary.node, 1)) if block.rotary else None
    if block.rotary is None or entry is None:
        return block
    positions = moved(builder, entry, region.tokens, order)
    return dataclasses.replace(block, rotary=dataclasses.replace(block.rotary, positions=positions))


def with_moved_angles(builder: Builder, block: Block, tokens: Tokens, order: Order) -> Block:
    """For tokens that move just before an operator that rotates them.

    The rows of its tables move rather than its positions, from which the CPU only counts on.
    """
    if block.rotary is None:
        return block
    flat = builder.op("Reshape", block.rotary.positions, builder.shape((-1,)))
    rows = builder.op("Gather", flat, order.forth)
    tables = tuple(
        View.of(builder.op("Gather", builder.view(each), rows), (tokens.count, each.shape[1]))
        for each in block.rotary.tables
    )
    own = View.of(builder.range(tokens.count), (tokens.count,))
    positions = builder.view(own.reshape((tokens.batch, tokens.length)))
    rotary = dataclasses.replace(block.rotary, positions=positions, tables=tables)
    return dataclasses.replace(block, rotary=rotary)


def moved_rows(
    builder: Builder, rows: ir.Value, width: Size, indices: ir.Value, tokens: Tokens
) -> ir.Value:
    """Return `rows`, of [batch, length, width], in the order of one of an `Order`'s `indices`."""
    flat = builder.op("Reshape", rows, builder.shape((-1, width)))
    by_row = builder.op("Reshape", indices, builder.shape((-1, tokens.length)))
    return builder.op("Gather", flat, by_row)


def reorder(
    edit: Edit,
    region: TokenRegion,
    order: Order,
    choose: Callable[[ir.Value, ir.Value], ir.Value] = lambda plain, moved: moved,
    finish: Callable[[ir.Value, ir.Value], ir.Value] = lambda original, rows: rows,
) -> None:
    """Move the tokens within `region`.

    `choose` gets each value as it is and as moved. `finish` gets each that leaves, and its rows.
    """
    builder, tokens = edit.builder(region.graph), region.tokens
    for (node, index), layout in region.entries.items():
        value = choose(operand(node, index), moved(builder, layout, tokens, order))
        edit.replace_input(node, index, value)
    for value, users in region.exits.items():
        layout = region.layout(value)
        rows = finish(
            value, picked(builder, by_token(builder, layout, tokens), order.back, RESTORES)
        )
        edit.insert_after(value, choose(value, laid_out(builder, rows, layout, tokens)), users)
