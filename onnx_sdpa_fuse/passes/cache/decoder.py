"""A decoder on a shared cache, as nodes.

The buffer holds each row's real tokens from its start, with no padding between them. So if the
decoder has a mask, the new tokens of a run move to the front of their rows before the first
layer, and back after the last.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import result_values
from onnx_sdpa_fuse.facts.bias import Band, TokenMask
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import input_with_role, kind, operand, outputs_with_role, readers
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH
from onnx_sdpa_fuse.passes.cache.angles import SlotTables, emit_slot_tables
from onnx_sdpa_fuse.passes.cache.fill import Fill, MaskReader, from_length
from onnx_sdpa_fuse.passes.cache.positions import PastReaders
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.routes.emitter import RouteEmitter, replacements
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import Counts, Emitted
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.order import Order
from onnx_sdpa_fuse.tokens.region import TokenRegion


@dataclass(frozen=True)
class Decoder:
    capacity: int
    plans: Sequence[Plan]
    facts: Facts
    tokens: Tokens
    buffers: Mapping[ir.Value, ir.Value]  # Each past, and its present.
    past_readers: PastReaders
    # The input that masks padding and the layers that it applies to, if there is one.
    mask: TokenMask | None
    region: TokenRegion | None
    positions: ir.Value | None  # The input that holds them, if there is one.
    # Whether each row's new tokens are counted. That lets a batch add several tokens to its past,
    # and rules out the fastest kernels.
    counts_by_row: bool
    slot_tables: Mapping[Block, SlotTables]

    @property
    def window(self) -> int | None:
        """The shortest that a cache of this capacity can outgrow."""
        windows = (plan.routes[0].form.window or self.capacity for plan in self.plans)
        return min((each for each in windows if each < self.capacity), default=None)

    @property
    def takes_one_token(self) -> bool:
        """Whether it was traced on one token, and so has no causal mask."""
        return self.plans[0].block.mask.band == Band() and self.tokens.length != 1


def emit_decoder(decoder: Decoder, analyses: Analyses, edit: Edit) -> None:
    _Emitter(decoder, analyses, edit).emit()


class _Emitter:
    def __init__(self, decoder: Decoder, analyses: Analyses, edit: Edit) -> None:
        self._decoder, self._analyses, self._edit = decoder, analyses, edit
        self._facts, self._tokens = decoder.facts, decoder.tokens
        self._builder = edit.builder(analyses.model.graph)
        self._fill = self._read_fill()
        self._tables: dict[tuple[View, ...], tuple[ir.Value, ...]] = {}
        self._order: Order | None = None
        if self._fill.real_new is not None and self._tokens.length != 1:
            real = self._builder.cast(self._fill.real_new, INT64)
            self._order = order.real_first(self._builder, real, self._tokens)

    def _read_fill(self) -> Fill:
        decoder, builder, positions = self._decoder, self._builder, self._decoder.positions
        if decoder.mask is not None:
            view = self._facts.view(positions).with_rank(2) if positions else None
            reader = MaskReader(builder, decoder.mask, self._tokens, decoder.capacity)
            if decoder.slot_tables and view is not None:
                return reader.quick_fill(view, decoder.window)
            return reader.fill(view, decoder.window)
        if positions is None:
            past = ir.val(PAST_LENGTH, INT64, [1])
            self._analyses.model.graph.inputs.append(past)
        else:
            flat = builder.op("Reshape", builder.cast(positions, INT64), builder.shape((-1,)))
            past = builder.slice(flat, 0, 0, 1)
        return from_length(builder, past, self._tokens, decoder.capacity)

    def emit(self) -> None:
        decoder = self._decoder
        self._replace_readers_of_the_past()
        for plan in decoder.plans:
            fold_shape_readers(self._edit, self._analyses, plan.block.bypassed)
        for plan in decoder.plans:
            self._emit_block(plan)
        if decoder.region is not None and self._order is not None:
            order.reorder(self._edit, decoder.region, self._order, finish=self._without_padding)
        self._spoil_other_outputs()
        self._edit.afterwards(lambda _: self._declare_sizes())

    def _replace_readers_of_the_past(self) -> None:
        builder, readers = self._builder, self._decoder.past_readers
        for value, position in readers.positions.items():
            self._edit.replace(value, position(builder, self._fill.columns))
        for node, index in readers.sizes:
            data = self._facts.data(operand(node, index))
            vector = builder.shape(tuple(data.flat))
            self._edit.replace_input(node, index, builder.reshape(vector, (data.size,), data.shape))

    @functools.cached_property
    def _is_batch_prompt(self) -> Size:
        """1 if several rows each have several new tokens, and they are not counted; else 0."""
        if self._decoder.counts_by_row or self._decoder.takes_one_token:
            return 0
        return sizes.derive("min", (self._tokens.batch - 1) * (self._tokens.length - 1), 1)

    @functools.cached_property
    def _is_first_prompt(self) -> Size:
        """1 if the operator is told that there is no past, which spares it a launch; else 0.

        A mask that is no wider than the new tokens shows that without a look at its numbers.
        """
        mask, length, tables = self._decoder.mask, self._tokens.length, self._decoder.slot_tables
        rotating = (e.block for e in self._decoder.plans if e.routes[0].changes.folds_rotary)
        # In a first prompt, the CPU's kernel reads only the first of the positions it is given.
        if mask is None or not tables or any(block not in tables for block in rotating):
            return self._is_batch_prompt
        is_whole = sizes.derive("min", length - 1, length + 1 - mask.tensor.view.shape[1])
        return sizes.derive("max", sizes.derive("min", is_whole, 1), self._is_batch_prompt)

    @functools.cached_property
    def _counts(self) -> Counts:
        builder, fill, capacity = self._builder, self._fill, self._decoder.capacity
        length = builder.cast(builder.on_device(self._tokens.length), FLOAT)
        if self._decoder.counts_by_row:
            new = builder.op("Expand", length, builder.shape((self._tokens.batch,)))
            if fill.real_new is not None:
                new = builder.op("Reshape", builder.sum(fill.real_new, 1), builder.shape((-1,)))
            return Counts(builder.op("Add", fill.real_past, new), new, capacity)
        # Padding counts as keys: it stands after the real ones, and the next run overwrites it.
        # The operator takes a batch's tokens only as a first prompt, whose total is its length.
        total = capacity - self._is_first_prompt * (capacity - self._tokens.length)
        past = fill.real_past
        if self._is_batch_prompt != 0:
            past = builder.op("Where", self._flag(self._is_batch_prompt), builder.constant(0), past)
        return Counts(builder.op("Add", past, length), None, total)

    def _flag(self, size: Size) -> ir.Value:
        return self._builder.cast(self._builder.on_device(size), BOOL)

    def _emit_block(self, plan: Plan) -> None:
        block, builder = plan.block, self._builder
        assert block.cache is not None
        counts = self._counts._replace(tables=self._slot_tables(block))
        served, region = block, self._decoder.region
        if region is not None and self._order is not None and not counts.tables:
            served = order.with_moved_positions(builder, block, region, self._order)
        output, present = RouteEmitter(builder, served, plan.routes[0]).emit(counts, plan.context)
        rows = builder.rows(output)
        if counts.queries and self._fill.real_new and self._analyses.has_dynamic_scales:
            # Its rows for padding are undefined, and would enter the next layer's scale.
            is_real = self._is_among_the_first(counts.queries)
            rows = builder.op("Where", is_real, rows, builder.constant(0, block.dtype))
        if plan is self._decoder.plans[-1]:
            rows = self._spoiled_by_problems(rows, block.dtype)
        found = replacements(builder, block, Emitted(View.by_head(rows, output.shape), present))
        outputs = (self._decoder.buffers[base_value(each)] for each in block.cache.past)
        for old, new in (dict(zip(outputs, present, strict=True)) | found).items():
            self._edit.replace(old, new)

    def _is_among_the_first(self, counts: ir.Value) -> ir.Value:
        """Return [batch, length, 1]: true at as many tokens of each row as `counts` says."""
        builder, length = self._builder, self._tokens.length
        ends = builder.op("Reshape", builder.cast(counts, INT64), builder.shape((-1, 1, 1)))
        return builder.op(
            "Less", builder.reshape(builder.range(length), (length,), (length, 1)), ends
        )

    def _slot_tables(self, block: Block) -> tuple[ir.Value, ...]:
        found = self._decoder.slot_tables.get(block)
        if found is None or block.rotary is None:
            return ()
        if block.rotary.tables not in self._tables:
            tables = emit_slot_tables(self._builder, found, block.rotary, self._facts)
            self._tables[block.rotary.tables] = tables
        return self._tables[block.rotary.tables]

    @functools.cached_property
    def _is_wrong(self) -> ir.Value | None:
        """A boolean that is true for inputs that cannot be served; None if there are none."""
        builder, fill = self._builder, self._fill
        problems = list(fill.problems)
        if self._is_batch_prompt != 0:
            has_past = builder.cast(builder.sum(fill.real_past), BOOL)
            problems.append(builder.op("And", has_past, self._flag(self._is_batch_prompt)))
        if not problems:
            return None
        return functools.reduce(functools.partial(builder.op, "Or"), problems)

    def _spoiled_by_problems(self, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
        if self._is_wrong is None:
            return rows
        return order.spoiled_if(self._builder, self._is_wrong, rows, dtype)

    def _spoil_other_outputs(self) -> None:
        """Mark those that no NaN reaches: an ArgMax turns it into a token that looks right."""
        builder, region = self._builder, self._decoder.region
        if self._is_wrong is None:
            return

        def results(value: ir.Value) -> list[ir.Value]:
            return [each for node in readers(value) for each in node.outputs]

        def float_results(value: ir.Value) -> list[ir.Value]:
            types = {each: self._facts.dtype(each) or FLOAT for each in results(value)}
            return [each for each, dtype in types.items() if dtype.is_floating_point()]

        last = result_values([self._decoder.plans[-1].block])
        unmarked = set(walk(last, results)) - set(walk(last, float_results))
        for value in self._analyses.model.graph.outputs:
            if value in unmarked and not (region and value in region.exits):
                is_wrong = builder.op("Reshape", self._is_wrong, builder.shape(()))
                dtype = self._facts.dtype(value) or FLOAT
                spoiled = order.spoiled_if(builder, is_wrong, value, dtype)
                self._edit.insert_after(value, spoiled, [])

    def _without_padding(self, original: ir.Value, rows: ir.Value) -> ir.Value:
        """The operator may leave its rows for padding undefined, so they become zeros.

        On inputs that cannot be served, a real token may have been taken for padding.
        """
        builder, dtype = self._builder, self._facts.dtype(original) or FLOAT
        assert self._fill.real_new is not None
        is_real = builder.cast(self._fill.real_new, BOOL)
        is_real = builder.op("Reshape", is_real, builder.shape((-1, 1)))
        if dtype.is_floating_point():
            rows = builder.op("Where", is_real, rows, builder.constant(0, dtype))
        return self._spoiled_by_problems(rows, dtype)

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
