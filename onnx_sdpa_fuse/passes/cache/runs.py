"""How the blocks of a decoder serve one kind of run: any run at all, or a step."""

import functools

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.releases import GIVEN_POSITIONS
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT32, INT64
from onnx_sdpa_fuse.passes.cache.angles import emit_slot_tables
from onnx_sdpa_fuse.passes.cache.columns import (
    ColumnBias,
    with_padding_kept,
)
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.empty_rows import averages_empty_rows
from onnx_sdpa_fuse.passes.cache.fill import Fill, MaskReader, from_length
from onnx_sdpa_fuse.passes.cache.moves import Inputs, moves_of, width_of_query
from onnx_sdpa_fuse.passes.cache.problems import Problems, mark
from onnx_sdpa_fuse.passes.cache.sinks import only_with_flash
from onnx_sdpa_fuse.passes.cache.windows import first_visible, hiding_bias
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.routes.emitter import RouteEmitter
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import Counts
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.layout import Tokens


class Run:
    def __init__(self, decoder: Decoder, builder: Builder, length: ir.Value | None) -> None:
        self._decoder, self._builder, self._given_length = decoder, builder, length
        self._facts, self._tokens = decoder.analyses.main_facts, decoder.tokens
        self._backend = decoder.analyses.backend
        self._tables: dict[tuple[View, ...], tuple[ir.Value, ...]] = {}
        self._fill = self._read_fill()
        self._moves = moves_of(decoder, builder, self._fill)
        self.columns = self._fill.columns
        self.wrong_rows = self._find_wrong_rows()

    @property
    def real(self) -> ir.Value:
        assert self._fill.reading is not None
        return self._fill.reading.real

    @functools.cached_property
    def _columns(self) -> ColumnBias:
        columns, count = self._moves.columns()
        queries = Tokens(self._tokens.batch, count)
        return ColumnBias(self._builder, self._fill, queries, columns, self._decoder.capacity)

    def _read_fill(self) -> Fill:
        decoder, builder = self._decoder, self._builder
        if decoder.mask is None:
            assert self._given_length is not None
            return from_length(builder, self._given_length, self._tokens, decoder.capacity)
        reader = MaskReader(builder, self._backend, decoder.mask, self._tokens, decoder.capacity)
        evidence = None if decoder.has_a_known_end else decoder.positions
        fill = reader.fill(evidence and builder.cast(evidence, FLOAT))
        return with_padding_kept(builder, fill, self._tokens) if decoder.keeps_padding else fill

    def _find_wrong_rows(self) -> ir.Value:
        return self._find_problems().wrong_rows(fails=self._decoder.runs_on_the_host)

    def _find_problems(self) -> Problems:
        decoder, builder, reading = self._decoder, self._builder, self._fill.reading
        problems = Problems(builder, self._backend, self._fill, self._tokens, decoder.capacity)
        if decoder.mask is None or reading is None:
            assert self._given_length is not None
            problems.check_length(self._given_length)
            return problems
        problems.check_against_the_cache(reading, self._marked_keys, decoder.has_a_known_end)
        for window in () if decoder.runs_on_the_host else decoder.windows:
            problems.check_window(reading, window)
        if self._takes_slot_tables:
            problems.check_positions(reading, *self._positions)
        if decoder.computes_with_its_mask:
            problems.check_numbers(decoder.mask)
        for plan in decoder.plans if decoder.serves_padding else ():
            if not averages_empty_rows(plan.block):
                problems.check_sees_a_key(self._columns.sees_a_key(plan.block))
        return problems

    @property
    def _marked_keys(self) -> ir.Value:
        cache = self._decoder.plans[-1].block.cache
        assert cache is not None
        return base_value(cache.past[0])

    @property
    def _takes_slot_tables(self) -> bool:
        return any(self._has_slot_tables(plan) for plan in self._decoder.plans)

    def _has_slot_tables(self, plan: Plan) -> bool:
        return plan.routes[0].changes.folds_rotary and plan.block in self._decoder.slot_tables

    @functools.cached_property
    def _positions(self) -> tuple[ir.Value, ir.Value]:
        """The positions as they are given, and as they fit into tables with a row for each slot."""
        builder, positions = self._builder, self._decoder.positions
        assert positions is not None
        given = builder.cast(positions, FLOAT)
        limits = map(builder.constant, (0, self._decoder.capacity - 1))
        return given, builder.op("Clip", given, *limits)

    def attend(self, layer: int) -> list[ir.Value]:
        """Return the rows that a block gives, and its two presents."""
        plan = self._decoder.plans[layer]
        block, builder, route = plan.block, self._builder, plan.routes[0]
        counts = self._counts()._replace(adapt=functools.partial(self._adapted, plan))
        rotates_by_token = route.changes.folds_rotary and not self._has_slot_tables(plan)
        served = self._moves.with_its_angles(block) if rotates_by_token else block
        output, present = RouteEmitter(builder, served, route).emit(counts, plan.context)
        rows = self._moves.results(block, builder.rows(output))
        if self._moves.moves_back and plan is self._decoder.plans[-1]:
            # In a row that cannot be served, a real token may have been taken for padding.
            rows = builder.op("Add", rows, mark(builder, self.wrong_rows, block.dtype))
        return [rows, *present]

    def finish(self, edit: Edit) -> None:
        self._moves.finish(edit, self.wrong_rows)

    def _counts(self) -> Counts:
        return self._moves.counts()

    def _adapted(self, plan: Plan, inputs: Inputs) -> Inputs:
        """Return the inputs of the operator as a shared cache needs them."""
        block, builder, decoder = plan.block, self._builder, self._decoder
        inputs = self._moves.new_tokens(block, inputs | self._angles_by_slot(plan))
        if plan is next((each for each in decoder.plans if each.routes[0].form.has_flash), None):
            inputs["sinks"] = only_with_flash(builder, inputs["sinks"], block.dtype)
        if decoder.serves_padding:
            width = width_of_query(block, inputs)
            inputs["query"] = self._columns.without_blind_queries(block, inputs["query"], width)
        if plan is decoder.plans[-1]:
            inputs |= self._marked(block, inputs)
        inputs = self._moves.all_tokens(block, inputs) | self._bias(plan)
        if "positions" in inputs and not self._backend.has_feature(GIVEN_POSITIONS):
            inputs = self._angles_in_slots(plan, inputs)
        return inputs | self._size_unless_too_large(plan)

    def _marked(self, block: Block, inputs: Inputs) -> Inputs:
        """Return the new keys and values with their `mark`, or the one input that holds them."""
        builder, dtype = self._builder, block.dtype
        role, is_key, marked = "key", np.array(True), {}
        if "key" in inputs:
            marked["value"] = builder.op(
                "Add", inputs["value"], mark(builder, self.wrong_rows, dtype)
            )
        else:
            assert isinstance(block.head_size, int)
            heads = np.array([block.heads, block.kv_heads, block.kv_heads])
            role, is_key = "query", np.repeat([False, True, False], heads * block.head_size)
        rows = builder.op("Add", inputs[role], mark(builder, self.wrong_rows, dtype, is_key))
        return marked | {role: self._blank_at_padding(rows, dtype)}

    def _blank_at_padding(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        decoder = self._decoder
        writes_padding = decoder.mask and decoder.chunks is None and not decoder.keeps_padding
        return self._moves.blank_at_padding(rows, dtype) if writes_padding else rows

    def _angles_by_slot(self, plan: Plan) -> Inputs:
        builder, rotary = self._builder, plan.block.rotary
        if rotary is None or not self._has_slot_tables(plan):
            return {}
        if rotary.tables not in self._tables:
            found, values = self._decoder.slot_tables[plan.block], map(base_value, rotary.tables)
            self._tables[rotary.tables] = emit_slot_tables(builder, found, values, self._facts)
        cos, sin = self._tables[rotary.tables]
        return {"cos": cos, "sin": sin, "positions": self._moves.moved(self._rows_of_tables)}

    @property
    def _rows_of_tables(self) -> ir.Value:
        return self._builder.cast(self._positions[1], INT64)

    def _angles_in_slots(self, plan: Plan, inputs: Inputs) -> Inputs:
        """For one row, on an operator that reads each token's angles at its slot."""
        assert self._decoder.is_one_row
        rows = self._table_rows(plan, inputs.pop("positions"))
        return inputs | {e: self._builder.op("Gather", inputs[e], rows) for e in ("cos", "sin")}

    def _table_rows(self, plan: Plan, positions: ir.Value) -> ir.Value:
        past = self._builder.cast(self._fill.past, INT64)
        return self._by_slot(positions, past, self._decoder.capacity)

    def _by_slot(self, positions: ir.Value, past: ir.Value, slots: Size) -> ir.Value:
        """Return the position of the new token in each slot. The others get any."""
        builder, flat = self._builder, self._builder.shape((-1,))
        tokens = builder.op("Sub", builder.range(slots), builder.op("Reshape", past, flat))
        tokens = builder.op("Clip", tokens, *map(builder.scalar, (0, self._tokens.length - 1)))
        return builder.op("Gather", builder.op("Reshape", positions, flat), tokens)

    def _size_unless_too_large(self, plan: Plan) -> Inputs:
        """Return the total length, through a node that fails if a tensor may not be bound."""
        builder, block, limit = self._builder, plan.block, plan.context.device.largest_binding
        if limit is None:
            return {}
        decoder, queries = self._decoder, self._moves.columns()[1]
        counts = [block.kv_heads * decoder.capacity, queries * (block.heads + 2 * block.kv_heads)]
        counts = [each * block.head_size for each in counts]
        if decoder.keeps_padding:
            heads = block.heads if block in decoder.lookups else 1
            counts.append(heads * queries * self._columns.width)
        largest = functools.reduce(functools.partial(sizes.derive, "max"), counts)
        size = self._tokens.batch * largest * (block.dtype.bitwidth // 8)
        if sizes.at_most(size, limit):
            return {}
        excess = builder.scalar(sizes.derive("floor", size - 1, limit))
        zero = builder.zero_or_failure(excess, parts.TOO_LARGE)
        total = self._columns.width if decoder.keeps_padding else self._counts().total
        assert total is not None
        return {"size": builder.cast(builder.op("Add", builder.scalar(total), zero), INT32)}

    def _bias(self, plan: Plan) -> Inputs:
        builder, decoder, reading = self._builder, self._decoder, self._fill.reading
        if decoder.keeps_padding:
            return self._columns.inputs(plan.block, decoder.lookups.get(plan.block))
        window = plan.routes[0].form.window
        if not (reading and window and window in decoder.windows and decoder.runs_on_the_host):
            return {}
        first = self._moves.moved(first_visible(builder, reading, self._fill.columns, window))
        bias = hiding_bias(builder, first, reading, self._tokens, plan.block.dtype)
        return {"attention_bias": bias, "size": builder.cast(builder.scalar(reading.width), INT32)}
