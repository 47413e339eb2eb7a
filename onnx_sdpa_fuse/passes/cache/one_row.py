"""A run of one row whose new tokens are all real, where each copy to the device is dear.

The host reads the mask, in integers, and sends what follows from it as one vector. The device only
looks whether the slot before the new tokens is written.
"""

import functools
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import INT32, INT64
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.fill import TOO_WIDE
from onnx_sdpa_fuse.passes.cache.moves import Inputs
from onnx_sdpa_fuse.passes.cache.runs import Run
from onnx_sdpa_fuse.routes.guards import count_of_real
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import Counts
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

_UNBEATEN = 2**31 - 1  # No key is as large.


class _Sent(NamedTuple):
    last: ir.Value  # The slot of the last new token.
    newest: ir.Value  # That of the last token before the run.
    least: ir.Value  # What its key must exceed for the run to be served.
    table_rows: ir.Value | None = None  # By slot, if there are tables with a row for each position.


def run_of(decoder: Decoder, builder: Builder, length: ir.Value | None) -> Run:
    """`length` is that of the past, for a decoder without a mask."""
    is_plain = decoder.mask and not (decoder.keeps_padding or decoder.computes_with_its_mask)
    return (_OneRow if decoder.is_one_row and is_plain else Run)(decoder, builder, length)


class _OneRow(Run):
    @property
    def _width(self) -> Size:
        assert self._fill.reading is not None
        return self._fill.reading.width

    def _past(self) -> ir.Value:
        builder, mask = self._builder, self._decoder.mask
        assert mask is not None
        excess = sizes.derive("max", self._width - self._decoder.capacity, 0)
        zero = builder.zero_or_failure(builder.shape((excess,)), TOO_WIDE)
        count = builder.op("Add", builder.sum(count_of_real(builder, mask)), zero)
        past = builder.op("Sub", count, builder.shape((self._tokens.length,)))
        return builder.op("Max", past, builder.shape((0,)))

    @functools.cached_property
    def _sent(self) -> _Sent:
        builder, past, one = self._builder, self._past(), self._builder.shape((1,))
        last = builder.op("Add", past, builder.shape((self._tokens.length - 1,)))
        newest = builder.op("Sub", builder.op("Max", past, one), one)
        # A written slot holds more than 0. An empty past needs none, so it gets -1.
        least = builder.op("Sub", builder.op("Min", past, one), one)
        parts, counts = [last, newest, least], list[Size]([1, 1, 1])
        if self._takes_slot_tables:
            parts[2] = builder.op("Where", self._is_in_tables(), least, builder.shape((_UNBEATEN,)))
            parts.append(self._by_slot(self._rows_of_tables, past, self._width))
            counts.append(self._width)
        joined = builder.cast(builder.op("Concat", *parts, axis=0), INT32)
        return _Sent(*builder.split(joined, 0, counts))

    def _is_in_tables(self) -> ir.Value:
        builder = self._builder
        is_kept = builder.op("Equal", self._given_positions, self._rows_of_tables)
        changed = builder.sum(builder.op("Where", is_kept, *map(builder.scalar, (0, 1))))
        return builder.op("Equal", changed, builder.scalar(0))

    @property
    def _given_positions(self) -> ir.Value:
        assert self._decoder.positions is not None
        return self._builder.cast(self._decoder.positions, INT64)

    @property
    def _rows_of_tables(self) -> ir.Value:
        limits = map(self._builder.scalar, (0, self._decoder.capacity - 1))
        return self._builder.op("Clip", self._given_positions, *limits)

    def _table_rows(self, plan: Plan, positions: ir.Value) -> ir.Value:
        if self._has_slot_tables(plan) and self._sent.table_rows is not None:
            return self._sent.table_rows
        return self._by_slot(positions, self._past(), self._width)

    def _find_wrong_rows(self) -> ir.Value:
        builder = self._builder
        held = builder.op("Gather", self._marked_keys, self._sent.newest, axis=2)
        least = builder.cast(self._sent.least, self._decoder.plans[-1].block.dtype)
        is_served = builder.op("Greater", builder.op("ReduceL1", held, keepdims=0), least)
        return builder.op("Reshape", builder.op("Not", is_served), builder.shape((1, 1)))

    def _counts(self) -> Counts:
        return super()._counts()._replace(total=self._width)

    def _adapted(self, plan: Plan, inputs: Inputs) -> Inputs:
        return super()._adapted(plan, inputs) | {"lengths": self._sent.last}

    def _blank_at_padding(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        return rows
