"""A decoder on a shared cache, as nodes.

The buffer holds each row's real tokens from its start, with no padding between them. So if the
decoder has a mask, the new tokens of a run move to the front of their rows before the first
layer, and back after the last. If layers with a state stand between the blocks, they must see the
tokens where they were, so those move before and after each block. `columns.py` has the exception.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.attention.sources import result_values
from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.facts.bias import Band, TokenMask
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    input_with_role,
    kind,
    operand,
    outputs_with_role,
    reader_results,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT32, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH
from onnx_sdpa_fuse.interface.states import find_states
from onnx_sdpa_fuse.passes.cache.angles import SlotTables, emit_slot_tables
from onnx_sdpa_fuse.passes.cache.columns import (
    ColumnBias,
    Lookup,
    with_padding_kept,
)
from onnx_sdpa_fuse.passes.cache.empty_rows import averages_empty_rows
from onnx_sdpa_fuse.passes.cache.fill import Fill, MaskReader, from_length, number, numbers
from onnx_sdpa_fuse.passes.cache.positions import PastReaders
from onnx_sdpa_fuse.passes.cache.problems import Problems, mark
from onnx_sdpa_fuse.passes.cache.replay import Replay, with_head_norms
from onnx_sdpa_fuse.passes.cache.sinks import only_with_flash
from onnx_sdpa_fuse.passes.cache.windows import first_visible, hiding_bias
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.routes.emitter import RouteEmitter, replacements
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import Counts, Emitted
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.heads import Head, spoil_outputs
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.order import Order
from onnx_sdpa_fuse.tokens.region import TokenRegion


@dataclass(frozen=True)
class Decoder:
    capacity: int
    plans: Sequence[Plan]
    analyses: Analyses  # With what a shared cache assumes.
    tokens: Tokens
    buffers: Mapping[ir.Value, ir.Value]  # Each past, and its present.
    past_readers: PastReaders
    # The input that masks padding and the layers that it applies to, if there is one.
    mask: TokenMask | None
    region: TokenRegion | None
    heads: Sequence[Head]  # What reads one of its positions, which may be padding.
    positions: ir.Value | None  # The input that holds them, if there is one.
    # How a batch adds several tokens to its past: the operator is told each row's number of them,
    # or gets the past again. None if the batch, or the run, always has one.
    chunks: Literal["counted", "replayed"] | None
    slot_tables: Mapping[Block, SlotTables]
    lookups: Mapping[Block, Lookup]  # The position biases.
    # Whether padded tokens go on into a state, so that they must come out as in the original.
    serves_padding: bool

    @property
    def keeps_padding(self) -> bool:
        """Whether the buffers hold every column of the mask."""
        return bool(self.lookups) or self.serves_padding

    @property
    def windows(self) -> list[int]:
        """Those that a cache of this capacity can outgrow."""
        windows = {plan.routes[0].form.window or self.capacity for plan in self.plans}
        return sorted(each for each in windows if each < self.capacity)

    @property
    def runs_on_the_host(self) -> bool:
        return runs_on_the_host(self.plans[0].block, self.plans[0].context.backend)

    def has_bias_for(self, window: int) -> bool:
        return self.runs_on_the_host and window in self.windows

    @property
    def takes_one_token(self) -> bool:
        """Whether it was traced on one token, and so has no causal mask."""
        return self.plans[0].block.mask.band == Band() and self.tokens.length != 1


def runs_on_the_host(block: Block, backend: Backend) -> bool:
    """There, a bias costs little, and a node can fail on account of its data."""
    is_left = bool(backend.objection(operators.GROUP_QUERY, block.dtype))
    return is_left or not backend.device.guard_waits


def emit_decoder(decoder: Decoder, edit: Edit) -> None:
    _Emitter(decoder, edit).emit()


def _swallows_nan(node: ir.Node) -> bool:
    """A kernel may give a number for NaN where it compares, or rounds to integers."""
    comparing = kind(node) in (
        "Relu",
        "Clip",
        "Min",
        "Max",
        "ReduceMin",
        "ReduceMax",
        "TopK",
        "Sign",
    )
    return comparing or "Quant" in node.op_type or "NBits" in node.op_type


class _Emitter:
    def __init__(self, decoder: Decoder, edit: Edit) -> None:
        self._decoder, self._analyses, self._edit = decoder, decoder.analyses, edit
        self._facts, self._tokens = decoder.analyses.main_facts, decoder.tokens
        self._builder = edit.builder(decoder.analyses.model.graph)
        self._tables: dict[tuple[View, ...], tuple[ir.Value, ...]] = {}
        self._order: Order | None = None
        self._replay: Replay | None = None
        self._fill = fill = self._read_fill()
        self._columns = ColumnBias(self._builder, fill, self._tokens, decoder.capacity)
        if decoder.chunks == "replayed":
            self._replay = Replay(self._builder, fill, self._tokens, decoder.capacity)
        elif fill.reading is not None and self._tokens.length != 1 and not decoder.keeps_padding:
            real = self._builder.cast(fill.reading.real, INT64)
            self._order = order.real_first(self._builder, real, self._tokens)
        self._wrong_rows = self._find_problems().wrong_rows(fails=decoder.runs_on_the_host)

    def _read_fill(self) -> Fill:
        decoder, builder = self._decoder, self._builder
        if decoder.mask is None:
            return from_length(builder, self._given_length, self._tokens, decoder.capacity)
        reader = MaskReader(builder, decoder.mask, self._tokens, decoder.capacity)
        fill = reader.fill(decoder.positions and builder.cast(decoder.positions, FLOAT))
        return with_padding_kept(builder, fill, self._tokens) if decoder.keeps_padding else fill

    @functools.cached_property
    def _given_length(self) -> ir.Value:
        if (positions := self._decoder.positions) is not None:
            return self._builder.slice(self._builder.cast(positions, INT64), 0, 0, 1)
        past = ir.val(PAST_LENGTH, INT64, [1])
        self._analyses.model.graph.inputs.append(past)
        return past

    def _find_problems(self) -> Problems:
        decoder, builder, reading = self._decoder, self._builder, self._fill.reading
        problems = Problems(builder, self._fill, self._tokens, decoder.capacity)
        if decoder.mask is None or reading is None:
            problems.check_length(self._given_length)
            return problems
        cache = decoder.plans[-1].block.cache
        assert cache is not None
        problems.check_against_the_cache(reading, base_value(cache.past[1]))
        for window in () if decoder.runs_on_the_host else decoder.windows:
            problems.check_window(reading, window)
        if decoder.slot_tables:
            problems.check_positions(reading, *self._positions)
        padding = decoder.plans[0].block.mask.padding
        is_summed = not all(each.counts_padding for each in decoder.lookups.values())
        if is_summed or (padding is not None and padding.tensor.dtype != BOOL):
            problems.check_numbers(decoder.mask)  # Else only its zeros count.
        for plan in decoder.plans if decoder.serves_padding else ():
            if not averages_empty_rows(plan.block):
                problems.check_sees_a_key(self._columns.sees_a_key(plan.block))
        return problems

    @functools.cached_property
    def _positions(self) -> tuple[ir.Value, ir.Value]:
        """The positions as they are given, and as they fit into tables with a row for each slot."""
        builder, positions = self._builder, self._decoder.positions
        assert positions is not None
        given = builder.cast(positions, FLOAT)
        limits = map(builder.constant, (0, self._decoder.capacity - 1))
        return given, builder.op("Clip", given, *limits)

    def emit(self) -> None:
        decoder = self._decoder
        self._replace_readers_of_the_past()
        for plan in decoder.plans:
            fold_shape_readers(self._edit, self._analyses, plan.block.bypassed)
        for plan in decoder.plans:
            self._emit_block(plan)
        if decoder.region is not None and self._order is not None:
            order.reorder(self._edit, decoder.region, self._order, finish=self._without_padding)
        self._spoil_outputs()
        self._edit.afterwards(lambda _: self._declare_sizes())

    def _replace_readers_of_the_past(self) -> None:
        builder, readers = self._builder, self._decoder.past_readers
        for value, position in readers.positions.items():
            self._edit.replace(value, position(builder, self._fill.columns))
        for (node, index), position in readers.numbers.items():
            self._edit.replace_input(node, index, position(builder, self._fill.columns))
        for node, index in readers.sizes:
            data = self._facts.data(operand(node, index))
            vector = builder.shape(tuple(data.flat))
            self._edit.replace_input(node, index, builder.reshape(vector, (data.size,), data.shape))

    @functools.cached_property
    def _counts(self) -> Counts:
        builder, fill, decoder = self._builder, self._fill, self._decoder

        def by_row(value: ir.Value) -> ir.Value:
            return builder.op("Reshape", value, builder.shape((-1,)))

        if self._replay is not None:
            return Counts(by_row(self._replay.keys), None, self._replay.total)
        if decoder.chunks == "counted":
            new = builder.op("Expand", fill.new, builder.shape((self._tokens.batch, 1)))
            return Counts(by_row(builder.op("Add", fill.past, new)), by_row(new), decoder.capacity)
        # Padding counts as keys: it stands after the real ones, and the next run overwrites it.
        keys = builder.op("Add", fill.past, number(builder, self._tokens.length))
        return Counts(by_row(keys), None, decoder.capacity)

    def _emit_block(self, plan: Plan) -> None:
        block, builder = plan.block, self._builder
        assert block.cache is not None
        counts = self._counts._replace(adapt=functools.partial(self._adapted, plan))
        emitter = RouteEmitter(builder, self._with_moved_angles(plan), plan.routes[0])
        output, present = emitter.emit(counts, plan.context)
        rows = self._results(plan, builder.rows(output))
        found = replacements(builder, block, Emitted(View.by_head(rows, output.shape), present))
        outputs = (self._decoder.buffers[base_value(each)] for each in block.cache.past)
        for old, new in (dict(zip(outputs, present, strict=True)) | found).items():
            self._edit.replace(old, new)

    @property
    def _own_order(self) -> Order | None:
        """The order in which each block takes its tokens, unless all layers have it."""
        return None if self._decoder.region else self._order

    def _with_moved_angles(self, plan: Plan) -> Block:
        block, region = plan.block, self._decoder.region
        if self._order is None or block in self._decoder.slot_tables:
            return block
        if region is not None:
            return order.with_moved_positions(self._builder, block, region, self._order)
        if not plan.routes[0].changes.folds_rotary:
            return block
        return order.with_moved_angles(self._builder, block, self._tokens, self._order)

    def _results(self, plan: Plan, rows: ir.Value) -> ir.Value:
        """Return the operator's output as the layers take it: [batch, length, width]."""
        builder, block, own_order = self._builder, plan.block, self._own_order
        width = block.heads * block.value_size
        if self._replay is not None:
            rows = self._replay.results(rows, width)
        # Its rows for padding are undefined. They would enter a scale, or outlast a factor of 0.
        is_read = self._analyses.has_dynamic_scales or own_order is not None
        if self._counts.queries and self._order and is_read:
            rows = self._blank_at_padding(rows, block.dtype)
        if own_order is not None:
            rows = order.moved_rows(builder, rows, width, own_order.back, self._tokens)
        moves_here = own_order or (self._replay and self._fill.reading)
        if moves_here and plan is self._decoder.plans[-1]:
            # In a row that cannot be served, a real token may have been taken for padding.
            return builder.op("Add", rows, mark(builder, self._wrong_rows, block.dtype))
        return rows

    def _adapted(self, plan: Plan, given: dict[str, ir.Value]) -> dict[str, ir.Value]:
        """Return the inputs of the operator, by role, as a shared cache needs them."""
        block, builder, inputs = plan.block, self._builder, dict(given)
        if block in self._decoder.slot_tables:
            inputs |= self._angles_by_slot(block)
        if "key" in inputs and (self._replay or self._own_order):
            parts = map(inputs.pop, OPERANDS)
            inputs["query"] = builder.op("Concat", *parts, axis=2)
        heads = block.heads if "key" in inputs else block.heads + 2 * block.kv_heads
        width = heads * block.head_size
        if self._replay and inputs.pop("query_gain", None) and inputs.pop("key_gain"):
            inputs["query"] = with_head_norms(builder, block, inputs["query"])
        if own_order := self._own_order:
            moved = order.moved_rows(builder, inputs["query"], width, own_order.forth, self._tokens)
            inputs["query"] = moved
        if plan is next((e for e in self._decoder.plans if e.routes[0].form.has_flash), None):
            inputs["sinks"] = only_with_flash(builder, inputs["sinks"], block.dtype)
        if self._decoder.serves_padding:
            inputs["query"] = self._columns.without_blind_queries(block, inputs["query"], width)
        if plan is self._decoder.plans[-1]:
            role = "value" if "value" in inputs else "query"
            inputs[role] = self._marked(inputs[role], block.dtype)
        if self._replay is not None:
            pasts = [inputs["past_key"], inputs["past_value"]]
            inputs["query"] = self._replay.prompt(block, inputs["query"], pasts)
            if block.rotary and "positions" in inputs:
                inputs |= self._replay.angles(inputs, block.rotary.tables[0].shape[1], block.dtype)
        if not self._decoder.keeps_padding:
            return inputs | self._window_bias(plan)
        return inputs | self._columns.inputs(block, self._decoder.lookups.get(block))

    def _marked(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        marked = self._builder.op("Add", rows, mark(self._builder, self._wrong_rows, dtype))
        decoder = self._decoder
        writes_padding = decoder.mask and decoder.chunks is None and not decoder.keeps_padding
        return self._blank_at_padding(marked, dtype) if writes_padding else marked

    def _blank_at_padding(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        """`rows` are [batch, length, width], with the real tokens first."""
        builder = self._builder
        is_real = builder.op("Less", numbers(builder, 0, self._tokens.length), self._fill.new)
        is_real = builder.op("Reshape", is_real, builder.shape((0, 0, 1)))
        return builder.op("Where", is_real, rows, builder.constant(0, dtype))

    def _angles_by_slot(self, block: Block) -> dict[str, ir.Value]:
        builder, rotary = self._builder, block.rotary
        assert rotary is not None
        if rotary.tables not in self._tables:
            found = self._decoder.slot_tables[block]
            self._tables[rotary.tables] = emit_slot_tables(
                builder, found, map(base_value, rotary.tables), self._facts
            )
        positions = builder.cast(self._positions[1], INT64)
        if self._order is not None:
            flat = builder.op("Reshape", positions, builder.shape((-1,)))
            moved = builder.op("Gather", flat, self._order.forth)
            positions = builder.op("Reshape", moved, builder.shape((-1, self._tokens.length)))
        cos, sin = self._tables[rotary.tables]
        return {"cos": cos, "sin": sin, "positions": positions}

    def _window_bias(self, plan: Plan) -> dict[str, ir.Value]:
        builder, reading, window = self._builder, self._fill.reading, plan.routes[0].form.window
        if not (reading and window and self._decoder.has_bias_for(window)):
            return {}
        first = first_visible(builder, reading, self._fill.columns, window)
        bias = hiding_bias(builder, first, reading, self._tokens, self._order, plan.block.dtype)
        return {"attention_bias": bias, "size": builder.cast(builder.scalar(reading.width), INT32)}

    def _spoil_outputs(self) -> None:
        builder, reading, heads = self._builder, self._fill.reading, []
        if reading is not None and self._decoder.heads:
            is_padding = builder.op("Not", builder.cast(reading.real, BOOL))
            heads = [(each, is_padding) for each in self._decoder.heads]
        spoil_outputs(heads, self._facts, self._edit, self._marked_outputs())

    def _marked_outputs(self) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Mark those that no NaN reaches: an ArgMax turns it into a token that looks right."""
        builder, region, graph = self._builder, self._decoder.region, self._analyses.model.graph

        def float_results(value: ir.Value) -> list[ir.Value]:
            passing = (node for node in readers(value) if not _swallows_nan(node))
            types = {e: self._facts.dtype(e) or FLOAT for node in passing for e in node.outputs}
            return [each for each, dtype in types.items() if dtype.is_floating_point()]

        blocks = [plan.block for plan in self._decoder.plans]
        unmarked = set(walk(result_values(blocks), reader_results))
        unmarked -= set(walk(result_values(blocks[-1:]), float_results))
        # The buffers keep their NaN, so whatever follows from a state is NaN too.
        unmarked -= {
            *self._decoder.buffers.values(),
            *(each.present for each in find_states(graph)),
        }
        for value in graph.outputs:
            if value in unmarked and not (region and value in region.exits):
                is_wrong = builder.cast(builder.sum(builder.cast(self._wrong_rows, FLOAT)), BOOL)
                dtype = self._facts.dtype(value) or FLOAT
                yield value, order.spoiled_if(builder, is_wrong, value, dtype)

    def _without_padding(self, original: ir.Value, rows: ir.Value) -> ir.Value:
        """The operator may leave its rows for padding undefined, so they become zeros.

        In a row that cannot be served, a real token may have been taken for padding.
        """
        builder, dtype = self._builder, self._facts.dtype(original) or FLOAT
        assert self._fill.reading is not None
        by_token = builder.shape((-1, 1))
        if dtype.is_floating_point():
            is_real = builder.op("Reshape", builder.cast(self._fill.reading.real, BOOL), by_token)
            rows = builder.op("Where", is_real, rows, builder.constant(0, dtype))
        shape = builder.shape((self._tokens.batch, self._tokens.length))
        is_wrong = builder.op("Reshape", builder.op("Expand", self._wrong_rows, shape), by_token)
        return order.spoiled_if(builder, is_wrong, rows, dtype)

    def _declare_sizes(self) -> None:
        decoder, graph = self._decoder, self._analyses.model.graph
        for node in (each for each in graph if kind(each) == operators.GROUP_QUERY):
            for part in ("key", "value"):
                past = input_with_role(node, f"past_{part}")
                if past is not None and past in decoder.buffers:
                    _, heads, _, size = self._facts.shape(past)
                    assert isinstance(heads, int) and isinstance(size, int)
                    (present,) = outputs_with_role(node, f"present_{part}")
                    batch = (past.shape or [None])[0]
                    past.shape = present.shape = ir.Shape([batch, heads, decoder.capacity, size])
        for value in graph.inputs if decoder.takes_one_token else ():
            if (
                value.shape is not None
                and value not in decoder.buffers
                and self._facts.has_shape(value)
            ):
                pairs = zip(value.shape, self._facts.shape(value), strict=True)
                value.shape = ir.Shape(
                    [1 if size == self._tokens.length else dim for dim, size in pairs]
                )
