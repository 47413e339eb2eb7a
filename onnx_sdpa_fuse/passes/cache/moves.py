"""How the new tokens of a run reach the front of their rows.

A buffer holds each row's real tokens from its start, with no padding between them. So real tokens
move to the front before attention and back after it: once for all layers if each treats its
tokens alike, and else around each block. `columns.py` has the buffers that need no moves.
"""

import functools
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.fill import Fill, number, numbers
from onnx_sdpa_fuse.passes.cache.replay import Replay, with_head_norms
from onnx_sdpa_fuse.routes.targets.base import Counts
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.order import Order

Inputs: TypeAlias = dict[str, ir.Value]  # Of the operator, by role.


def moves_of(decoder: Decoder, builder: Builder, fill: Fill) -> "Moves":
    if decoder.chunks == "replayed":
        return _ThroughTheDetour(decoder, builder, fill)
    is_in_order = decoder.tokens.length == 1 or decoder.is_one_row
    if fill.reading is None or is_in_order or decoder.keeps_padding:
        return Moves(decoder, builder, fill)
    moved = _AroundLayers if decoder.region else _AroundBlocks
    return moved(decoder, builder, fill)


class Moves:
    """The tokens stay where they are. Subclasses move them."""

    # Whether the results of a block come back to their places at once.
    moves_back = False

    def __init__(self, decoder: Decoder, builder: Builder, fill: Fill) -> None:
        self._decoder, self._builder, self._fill = decoder, builder, fill
        self._tokens = decoder.tokens

    def counts(self) -> Counts:
        builder, fill, capacity = self._builder, self._fill, self._decoder.capacity
        if self._decoder.chunks == "counted":
            new = builder.op("Expand", fill.new, builder.shape((self._tokens.batch, 1)))
            return Counts(self._flat(builder.op("Add", fill.past, new)), self._flat(new), capacity)
        # Padding counts as keys: it stands after the real ones, and the next run overwrites it.
        keys = builder.op("Add", fill.past, number(builder, self._tokens.length))
        return Counts(self._flat(keys), None, capacity)

    def _flat(self, value: ir.Value) -> ir.Value:
        return self._builder.op("Reshape", value, self._builder.shape((-1,)))

    def columns(self) -> tuple[ir.Value, Size]:
        """For buffers that keep padding: the column of each query of the operator, and how many."""
        return self._fill.columns, self._tokens.length

    def moved(self, numbers: ir.Value) -> ir.Value:
        """Return `numbers`, of [batch, length], in the order in which the operator wants them."""
        return numbers

    def with_its_angles(self, block: Block) -> Block:
        """Return `block` for an operator that rotates by tables with a row for each token."""
        return block

    def new_tokens(self, block: Block, inputs: Inputs) -> Inputs:
        """Return the inputs with the new tokens in their order, still one row for each."""
        return inputs

    def all_tokens(self, block: Block, inputs: Inputs) -> Inputs:
        """Return the inputs with any cached tokens that come again."""
        return inputs

    def results(self, block: Block, rows: ir.Value) -> ir.Value:
        """Return the operator's output as the layers take it: [batch, length, width]."""
        return rows

    def finish(self, edit: Edit, wrong_rows: ir.Value) -> None:
        """Called once, after the last block."""

    def blank_at_padding(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        """`rows` are [batch, length, width], with the real tokens first."""
        builder = self._builder
        is_real = builder.op("Less", numbers(builder, 0, self._tokens.length), self._fill.new)
        is_real = builder.op("Reshape", is_real, builder.shape((0, 0, 1)))
        return builder.op("Where", is_real, rows, builder.constant(0, dtype))


def width_of_query(block: Block, inputs: Inputs) -> Size:
    """Return the width of the first input, which may hold the key and the value too."""
    heads = block.heads if "key" in inputs else block.heads + 2 * block.kv_heads
    return heads * block.head_size


def _joined(builder: Builder, inputs: Inputs) -> Inputs:
    """Return `inputs` with query, key and value in one tensor, which one Gather can move."""
    if "key" not in inputs:
        return dict(inputs)
    joined = builder.op("Concat", *(inputs[role] for role in OPERANDS), axis=2)
    return {role: each for role, each in inputs.items() if role not in OPERANDS} | {"query": joined}


class _Sorted(Moves):
    @functools.cached_property
    def _order(self) -> Order:
        assert self._fill.reading is not None
        real = self._builder.cast(self._fill.reading.real, INT64)
        return order.real_first(self._builder, real, self._tokens)

    def moved(self, numbers: ir.Value) -> ir.Value:
        builder = self._builder
        flat = builder.op("Gather", self._flat(numbers), self._order.forth)
        return builder.op("Reshape", flat, builder.shape((-1, self._tokens.length)))


class _AroundLayers(_Sorted):
    def with_its_angles(self, block: Block) -> Block:
        assert self._decoder.region is not None
        return order.with_moved_positions(self._builder, block, self._decoder.region, self._order)

    def results(self, block: Block, rows: ir.Value) -> ir.Value:
        # Rows that the operator does not count are undefined, and would enter a scale.
        is_read = self._decoder.chunks == "counted" and self._decoder.analyses.has_dynamic_scales
        return self.blank_at_padding(rows, block.dtype) if is_read else rows

    def finish(self, edit: Edit, wrong_rows: ir.Value) -> None:
        assert self._decoder.region is not None
        finish = functools.partial(self._without_padding, wrong_rows)
        order.reorder(edit, self._decoder.region, self._order, finish=finish)

    def _without_padding(
        self, wrong_rows: ir.Value, original: ir.Value, rows: ir.Value
    ) -> ir.Value:
        """The operator may leave its rows for padding undefined, so they become zeros.

        In a row that cannot be served, a real token may have been taken for padding.
        """
        builder, dtype = self._builder, self._decoder.analyses.main_facts.dtype(original) or FLOAT
        assert self._fill.reading is not None
        by_token = builder.shape((-1, 1))
        if dtype.is_floating_point():
            is_real = builder.op("Reshape", builder.cast(self._fill.reading.real, BOOL), by_token)
            rows = builder.op("Where", is_real, rows, builder.constant(0, dtype))
        shape = builder.shape((self._tokens.batch, self._tokens.length))
        is_wrong = builder.op("Reshape", builder.op("Expand", wrong_rows, shape), by_token)
        return order.spoiled_if(builder, is_wrong, rows, dtype)


class _AroundBlocks(_Sorted):
    moves_back = True

    def with_its_angles(self, block: Block) -> Block:
        return order.with_moved_angles(self._builder, block, self._tokens, self._order)

    def new_tokens(self, block: Block, inputs: Inputs) -> Inputs:
        inputs = _joined(self._builder, inputs)
        rows, width = inputs["query"], width_of_query(block, inputs)
        moved = order.moved_rows(self._builder, rows, width, self._order.forth, self._tokens)
        return inputs | {"query": moved}

    def results(self, block: Block, rows: ir.Value) -> ir.Value:
        # Rows that the operator does not count are undefined, and would outlast a factor of 0.
        if self._decoder.chunks == "counted":
            rows = self.blank_at_padding(rows, block.dtype)
        width = block.heads * block.value_size
        return order.moved_rows(self._builder, rows, width, self._order.back, self._tokens)


class _ThroughTheDetour(Moves):
    """`replay.py` gathers each block's rows anyway, and sorts them as it does."""

    def __init__(self, decoder: Decoder, builder: Builder, fill: Fill) -> None:
        super().__init__(decoder, builder, fill)
        self.moves_back = fill.reading is not None and not decoder.keeps_padding
        self._replay = Replay(builder, fill, self._tokens, decoder.capacity, sorts=self.moves_back)

    def columns(self) -> tuple[ir.Value, Size]:
        return self._replay.columns()

    def counts(self) -> Counts:
        return Counts(self._flat(self._replay.keys), None, self._replay.total)

    def new_tokens(self, block: Block, inputs: Inputs) -> Inputs:
        inputs = _joined(self._builder, inputs)
        if "query_gain" in inputs:
            del inputs["query_gain"], inputs["key_gain"]
            inputs["query"] = with_head_norms(self._builder, block, inputs["query"])
        return inputs

    def all_tokens(self, block: Block, inputs: Inputs) -> Inputs:
        pasts = [inputs["past_key"], inputs["past_value"]]
        inputs = inputs | {"query": self._replay.prompt(block, inputs["query"], pasts)}
        if block.rotary and "positions" in inputs:
            inputs |= self._replay.angles(inputs, block.rotary.tables[0].shape[1], block.dtype)
        return inputs

    def results(self, block: Block, rows: ir.Value) -> ir.Value:
        return self._replay.results(rows, block.heads * block.value_size)
