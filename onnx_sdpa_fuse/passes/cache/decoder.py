"""A decoder on a shared cache, as nodes.

The buffer holds each row's real tokens from its start, with no padding between them. So the new
tokens of a run move to the front of their rows before the first layer, and back after the last.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import operand
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.passes.cache.positions import Positions
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.routes.emitter import RouteEmitter, replacements
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import Counts
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import base_value
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.region import TokenRegion


@dataclass(frozen=True)
class Decoder:
    capacity: int
    plans: Sequence[Plan]
    region: TokenRegion
    buffers: Mapping[ir.Value, ir.Value]  # Each past, and its present.
    positions: Positions

    @property
    def has_many_rows(self) -> bool:
        """Only a batch needs its new tokens counted by row, which rules out the fastest kernel."""
        return self.region.tokens.batch != 1

    @property
    def window(self) -> int | None:
        """The shortest that a cache of this capacity can outgrow."""
        windows = (plan.routes[0].form.window or self.capacity for plan in self.plans)
        return min((each for each in windows if each < self.capacity), default=None)


def emit_decoder(decoder: Decoder, analyses: Analyses, edit: Edit) -> None:
    region, builder = decoder.region, edit.builder(decoder.region.graph)
    mask = _Mask(builder, decoder)
    counts = mask.counts()
    for value, position in decoder.positions.values.items():
        edit.replace(value, position(builder, mask.columns))
    for node, index in decoder.positions.sizes:
        data = region.facts.data(operand(node, index))
        edit.replace_input(
            node, index, builder.reshape(builder.shape(tuple(data.flat)), (data.size,), data.shape)
        )
    for plan in decoder.plans:
        fold_shape_readers(edit, analyses, plan.block.bypassed)
    real_first = order.real_first(builder, builder.cast(mask.new, INT64), region.tokens)
    for plan in decoder.plans:
        served = _with_moved_positions(builder, plan.block, region, real_first)
        emitted = RouteEmitter(builder, served, plan.routes[0]).emit(counts, plan.context)
        outputs = (
            (decoder.buffers[base_value(each)] for each in plan.block.cache.past)
            if plan.block.cache
            else ()
        )
        found = dict(zip(outputs, emitted.present, strict=True)) | replacements(
            builder, plan.block, emitted
        )
        for old, new in found.items():
            edit.replace(old, new)

    def finish(original: ir.Value, rows: ir.Value) -> ir.Value:
        return mask.finished(rows, region.facts.dtype(original) or FLOAT)

    order.reorder(edit, region, real_first, finish=finish)
    for block in region.blocks:
        for past in map(base_value, block.cache.past if block.cache else ()):
            assert isinstance(block.head_size, int)
            batch = (past.shape or [None])[0]
            shape = ir.Shape([batch, block.kv_heads, decoder.capacity, block.head_size])
            past.shape = decoder.buffers[past].shape = shape


def _with_moved_positions(
    builder: Builder, block: Block, region: TokenRegion, real_first: order.Order
) -> Block:
    """An operator that rotates reads the positions past the node at which they enter the region."""
    entry = region.entries.get((block.rotary.node, 1)) if block.rotary else None
    if block.rotary is None or entry is None:
        return block
    positions = order.moved(builder, entry, region.tokens, real_first)
    return dataclasses.replace(block, rotary=dataclasses.replace(block.rotary, positions=positions))


class _Mask:
    """What the attention mask says, computed on the device. Counts are exact in float32."""

    def __init__(self, builder: Builder, decoder: Decoder) -> None:
        self._builder, self._decoder = builder, decoder
        padding, tokens = decoder.region.blocks[0].mask.padding, decoder.region.tokens
        assert padding is not None
        self._width = padding.tensor.view.shape[3]
        flags = builder.cast(order.holds(builder, padding, padding.visible), FLOAT)
        batch = padding.tensor.view.shape[0]
        self.real = builder.reshape(flags, padding.tensor.view.shape, (batch, self._width))
        self._end = self._filled_columns()
        steps = builder.op("Range", *map(builder.scalar, (-tokens.length, 0, 1)))
        self.columns = builder.op("Add", steps, builder.cast(self._end, INT64))
        self.new = builder.op("Gather", self.real, self.columns, axis=1)

    def counts(self) -> Counts:
        builder, decoder = self._builder, self._decoder
        keys, new = self._per_row(self.real), self._per_row(self.new)
        if decoder.has_many_rows:
            return Counts(keys, new, decoder.capacity)
        # Padding counts as keys: it stands after the real ones, and the next run overwrites it.
        length = builder.cast(builder.on_device(decoder.region.tokens.length), FLOAT)
        keys = builder.op("Add", builder.op("Sub", keys, new), length)
        return Counts(keys, None, decoder.capacity)

    def _per_row(self, flags: ir.Value) -> ir.Value:
        builder = self._builder
        return builder.op("Reshape", builder.sum(flags, 1), builder.shape((-1,)))

    def _filled_columns(self) -> ir.Value:
        """All of a narrower mask. One as wide as the cache is filled up to its last real token."""
        builder, width, length = self._builder, self._width, self._decoder.region.tokens.length
        excess = sizes.derive("max", width - self._decoder.capacity + 1, 0)
        if not self._decoder.has_many_rows:
            # The operator would take a prompt of the whole capacity to have no holes.
            excess += 2 * sizes.derive("max", length - self._decoder.capacity + 1, 0)
        choices = builder.shape((width, length))
        fewest = builder.op("Gather", choices, builder.scalar(excess))
        if node := fewest.producer():  # This fails on the host, before anything is written.
            node.name = f"{node.name}: the attention mask is wider than the shared cache"
        one = builder.scalar(1)
        fewest = builder.op("Range", fewest, builder.op("Add", fewest, one), one)
        numbers = builder.cast(builder.op("Range", *map(builder.scalar, (1, width + 1, 1))), FLOAT)
        last = builder.op("ReduceMax", builder.op("Mul", self.real, numbers), keepdims=0)
        return builder.op("Max", last, builder.cast(fewest, FLOAT))

    def finished(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        """The operator leaves its rows for padding undefined, so they become zeros."""
        builder, window = self._builder, self._decoder.window
        is_real = builder.op("Reshape", builder.cast(self.new, BOOL), builder.shape((-1, 1)))
        rows = builder.op("Where", is_real, rows, builder.constant(0, dtype))
        if window is None or not dtype.is_floating_point():
            return rows
        is_long = builder.op("Greater", self._end, builder.constant(window))
        is_wrong = builder.op("And", is_long, self._has_holes())
        return builder.op("Where", is_wrong, builder.constant(math.nan, dtype), rows)

    def _has_holes(self) -> ir.Value:
        """The original's window counts the padding in such a row, and the buffer's does not."""
        builder, one = self._builder, self._builder.scalar(1)
        before, after = (builder.op("CumSum", self.real, one, reverse=each) for each in (0, 1))
        is_between = builder.op(
            "Min", before, after, builder.op("Sub", builder.constant(1), self.real)
        )
        return builder.op(
            "Greater", builder.op("ReduceMax", is_between, keepdims=0), builder.constant(0)
        )
