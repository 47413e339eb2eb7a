"""Buffers that keep the padding: each token lies at its column of the mask, and a bias hides keys.

That serves what buffers of real tokens cannot: a position bias, which may count padding, and a
step whose padded tokens go on into a state. With a bias, CUDA runs the operator unfused.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.bias import Add, counts_padding
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import data_sources, operand
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT32, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.cache.fill import Fill, number, real_before
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.layout import Tokens


class Lookup(NamedTuple):
    """A position bias, as `position_biases.py` spells it."""

    table: ir.Value  # [heads, capacity]
    counts_padding: bool


def lookup_of(block: Block) -> Lookup | None:
    last = block.bias[-1] if block.bias else None
    starts = [base_value(last.term.view)] if isinstance(last, Add) else []
    through = operators.CASTS | operators.REARRANGING
    for value in walk(starts, lambda each: data_sources(each, through)):
        if (counts := counts_padding(value)) is not None and (node := value.producer()):
            return Lookup(operand(node), counts)
    return None


def apart_from_its_lookup(block: Block, masks: Masks) -> tuple[Block, Lookup | None]:
    """Return `block` with its mask alone, and the position bias that is added to that."""
    if (lookup := lookup_of(block)) is None:
        return block, None
    mask = masks.meaning(block.bias[:-1], block.shape, True, block.hiding.level)
    return dataclasses.replace(block, bias=block.bias[:-1], mask=mask, bare_mask=mask), lookup


def with_padding_kept(builder: Builder, fill: Fill, tokens: Tokens) -> Fill:
    """Return `fill` for buffers in which every row holds every column."""
    first = builder.slice(builder.cast(fill.columns, FLOAT), 0, 0, 1)
    past, new = (
        builder.op("Expand", each, builder.shape((tokens.batch, 1)))
        for each in (first, number(builder, tokens.length))
    )
    return fill._replace(past=past, new=new)


class ColumnBias:
    """Builds the operator's bias, of [batch or 1, heads or 1, length, width]."""

    def __init__(
        self, builder: Builder, fill: Fill, queries: Tokens, columns: ir.Value, capacity: int
    ) -> None:
        """`columns` says where each of a row's `queries` stands."""
        self._builder, self._fill, self._tokens, self._columns = builder, fill, queries, columns
        self.width = fill.reading.width if fill.reading else capacity

    def inputs(self, block: Block, lookup: Lookup | None) -> dict[str, ir.Value]:
        """Return the operator's inputs for the bias, by role."""
        builder, reading, dtype = self._builder, self._fill.reading, block.dtype
        bias = builder.constant(0, dtype)
        if lookup is not None:
            table = builder.cast(lookup.table, dtype)
            bias = self._looked_up(table, lookup.counts_padding, block.heads)
        if (is_visible := self._is_visible(block)) is not None:
            floor = builder.constant(block.precision.mask_floor, dtype)
            bias = builder.op("Where", is_visible, bias, floor)
        is_a_whole_row = reading is not None and self._tokens.length == 1
        if lookup is None and not is_a_whole_row:
            bias = builder.op(
                "Expand", bias, builder.shape((1, 1, self._tokens.length, self.width))
            )
        return {"attention_bias": bias, "size": builder.cast(builder.scalar(self.width), INT32)}

    @functools.cached_property
    def _distances(self) -> ir.Value:
        """[1, 1, length, width]. They are negative at later keys, which the operator hides."""
        builder = self._builder
        own = builder.op("Reshape", self._columns, builder.shape((1, 1, -1, 1)))
        return builder.op("Sub", own, builder.range(self.width))

    def _looked_up(self, table: ir.Value, counts_padding: bool, heads: int) -> ir.Value:
        builder, reading = self._builder, self._fill.reading
        rows: Size = 1
        distances = self._distances
        if reading is not None and not counts_padding:
            counted = real_before(builder, reading)
            own = builder.op("Gather", counted, self._columns, axis=1)
            own = builder.op("Reshape", own, builder.shape((0, 1, -1, 1)))
            keys = builder.op("Reshape", counted, builder.shape((0, 1, 1, -1)))
            rows, distances = self._tokens.batch, builder.cast(builder.op("Sub", own, keys), INT64)
        picked = builder.op("Gather", table, distances, axis=1)
        shape = (heads, rows, self._tokens.length, self.width)
        by_head = builder.reshape(picked, (heads, rows, 1, *shape[2:]), shape)
        return builder.view(View.of(by_head, shape).transpose((1, 0, 2, 3)))

    def _is_visible(self, block: Block) -> ir.Value | None:
        builder, reading = self._builder, self._fill.reading
        flags = []
        if reading is not None:
            flags.append(builder.op("Reshape", reading.is_real, builder.shape((0, 1, 1, -1))))
        if block.mask.band and block.mask.band.window:
            window = builder.constant(block.mask.band.window, INT64)
            flags.append(builder.op("Less", self._distances, window))
        return builder.op("And", *flags) if len(flags) == 2 else next(iter(flags), None)

    def sees_a_key(self, block: Block) -> ir.Value:
        """Return booleans of [batch, 1, 1], for a step of one token."""
        builder, is_visible = self._builder, self._is_visible(block)
        assert is_visible is not None
        count = builder.sum(builder.cast(is_visible, FLOAT), 3)
        return builder.op("Reshape", builder.cast(count, BOOL), builder.shape((0, 1, 1)))

    def without_blind_queries(self, block: Block, rows: ir.Value, width: Size) -> ir.Value:
        """Zero each query that sees no key. In 16 bits, no fill wipes out its scores.

        `rows` are [batch, 1, width], and may hold keys and values after the query.
        """
        builder = self._builder
        assert isinstance(width, int) and isinstance(block.head_size, int)
        is_no_query = np.arange(width) >= block.heads * block.head_size
        stays = builder.op("Or", self.sees_a_key(block), builder.constant(is_no_query, BOOL))
        return builder.op("Where", stays, rows, builder.constant(0, block.dtype))
