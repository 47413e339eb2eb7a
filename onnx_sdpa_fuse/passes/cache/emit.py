"""A decoder on a shared cache, as nodes."""

import functools

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    input_with_role,
    kind,
    operand,
    outputs_with_role,
)
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT32, INT64
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH
from onnx_sdpa_fuse.passes.cache.angles import emit_slot_tables
from onnx_sdpa_fuse.passes.cache.columns import (
    ColumnBias,
    with_padding_kept,
)
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.empty_rows import averages_empty_rows
from onnx_sdpa_fuse.passes.cache.fill import Fill, MaskReader, from_length
from onnx_sdpa_fuse.passes.cache.moves import Inputs, moves_of, width_of_query
from onnx_sdpa_fuse.passes.cache.outputs import mark_outputs
from onnx_sdpa_fuse.passes.cache.problems import Problems, mark
from onnx_sdpa_fuse.passes.cache.sinks import only_with_flash
from onnx_sdpa_fuse.passes.cache.windows import first_visible, hiding_bias
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.routes.emitter import RouteEmitter, replacements
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import Emitted
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.layout import Tokens


def emit_decoder(decoder: Decoder, edit: Edit) -> None:
    _Emitter(decoder, edit).emit()


class _Emitter:
    def __init__(self, decoder: Decoder, edit: Edit) -> None:
        self._decoder, self._analyses, self._edit = decoder, decoder.analyses, edit
        self._facts, self._tokens = decoder.analyses.main_facts, decoder.tokens
        self._builder = edit.builder(decoder.analyses.model.graph)
        self._tables: dict[tuple[View, ...], tuple[ir.Value, ...]] = {}
        self._fill = fill = self._read_fill()
        self._moves = moves_of(decoder, self._builder, fill)
        self._wrong_rows = self._find_problems().wrong_rows(fails=decoder.runs_on_the_host)

    @functools.cached_property
    def _columns(self) -> ColumnBias:
        columns, count = self._moves.columns()
        queries = Tokens(self._tokens.batch, count)
        return ColumnBias(self._builder, self._fill, queries, columns, self._decoder.capacity)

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
        problems.check_against_the_cache(reading, base_value(cache.past[0]))
        for window in () if decoder.runs_on_the_host else decoder.windows:
            problems.check_window(reading, window)
        if decoder.slot_tables:
            problems.check_positions(reading, *self._positions)
        padding = decoder.plans[0].block.mask.padding
        # A position bias may have computed with the mask. Else only the zeros of flags count.
        if decoder.lookups or (padding is not None and padding.tensor.dtype != BOOL):
            problems.check_numbers(decoder.mask)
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
        self._moves.finish(self._edit, self._wrong_rows)
        mark_outputs(decoder, self._edit, self._fill, self._wrong_rows)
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

    def _emit_block(self, plan: Plan) -> None:
        block, builder, route = plan.block, self._builder, plan.routes[0]
        assert block.cache is not None
        counts = self._moves.counts()._replace(adapt=functools.partial(self._adapted, plan))
        rotates_by_token = route.changes.folds_rotary and block not in self._decoder.slot_tables
        served = self._moves.with_its_angles(block) if rotates_by_token else block
        output, present = RouteEmitter(builder, served, route).emit(counts, plan.context)
        rows = self._moves.results(block, builder.rows(output))
        if self._moves.moves_back and plan is self._decoder.plans[-1]:
            # In a row that cannot be served, a real token may have been taken for padding.
            rows = builder.op("Add", rows, mark(builder, self._wrong_rows, block.dtype))
        found = replacements(builder, block, Emitted(View.by_head(rows, output.shape), present))
        outputs = (self._decoder.buffers[base_value(each)] for each in block.cache.past)
        for old, new in (dict(zip(outputs, present, strict=True)) | found).items():
            self._edit.replace(old, new)

    def _adapted(self, plan: Plan, inputs: Inputs) -> Inputs:
        """Return the inputs of the operator as a shared cache needs them."""
        block, builder, decoder = plan.block, self._builder, self._decoder
        inputs = self._moves.new_tokens(block, inputs | self._angles_by_slot(block))
        if plan is next((each for each in decoder.plans if each.routes[0].form.has_flash), None):
            inputs["sinks"] = only_with_flash(builder, inputs["sinks"], block.dtype)
        if decoder.serves_padding:
            width = width_of_query(block, inputs)
            inputs["query"] = self._columns.without_blind_queries(block, inputs["query"], width)
        if plan is decoder.plans[-1]:
            inputs |= self._marked(block, inputs)
        return self._moves.all_tokens(block, inputs) | self._bias(plan)

    def _marked(self, block: Block, inputs: Inputs) -> Inputs:
        """Return the new keys and values with their `mark`, or the one input that holds them."""
        builder, decoder, dtype = self._builder, self._decoder, block.dtype
        role, is_key, marked = "key", np.array(True), {}
        if "key" in inputs:
            marked["value"] = builder.op(
                "Add", inputs["value"], mark(builder, self._wrong_rows, dtype)
            )
        else:
            assert isinstance(block.head_size, int)
            heads = np.array([block.heads, block.kv_heads, block.kv_heads])
            role, is_key = "query", np.repeat([False, True, False], heads * block.head_size)
        rows = builder.op("Add", inputs[role], mark(builder, self._wrong_rows, dtype, is_key))
        writes_padding = decoder.mask and decoder.chunks is None and not decoder.keeps_padding
        return marked | {
            role: self._moves.blank_at_padding(rows, dtype) if writes_padding else rows
        }

    def _angles_by_slot(self, block: Block) -> Inputs:
        builder, rotary, found = self._builder, block.rotary, self._decoder.slot_tables.get(block)
        if rotary is None or found is None:
            return {}
        if rotary.tables not in self._tables:
            values = map(base_value, rotary.tables)
            self._tables[rotary.tables] = emit_slot_tables(builder, found, values, self._facts)
        cos, sin = self._tables[rotary.tables]
        positions = self._moves.moved(builder.cast(self._positions[1], INT64))
        return {"cos": cos, "sin": sin, "positions": positions}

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
