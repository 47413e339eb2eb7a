"""How full a shared cache is in each run, computed on the device.

A decoder tells that through its attention mask. One without a mask tells it through
`cache_position`, or through an input that this pass adds. Counts are exact in float32.

A step costs what it launches. So work that only some runs need has an axis that is empty in all
the others.
"""

import functools
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.backends.releases import EMPTY_REDUCTION
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens.layout import Tokens

TOO_WIDE = "the attention mask is wider than the shared cache"


class Evidence(NamedTuple):
    """What the positions say of a mask that ends in zeros."""

    choice: ir.Value  # 0 if they confirm no reading.
    conflict: (
        ir.Value
    )  # Not all 0 if they count tokens under one reading, and columns under another.


class Reading(NamedTuple):
    """Where a mask puts the new tokens."""

    width: Size
    is_real: ir.Value  # [batch, width] of booleans.
    real: ir.Value  # [batch, length]: 1 at the new tokens that are real.
    slots: ir.Value  # [batch, length]: where each of those goes in the buffers.
    last: ir.Value  # How many columns there are up to the last real token of any row.
    evidence: Evidence | None


class Fill(NamedTuple):
    columns: ir.Value  # [length]: how many tokens, padding included, stand before each new one.
    past: ir.Value  # [batch, 1]: how many slots each row has filled before the run.
    new: ir.Value  # [batch, 1] or [1]: how many it fills in the run.
    reading: Reading | None = None


def indicator(size: Size) -> Size:
    """Return 1 if `size` is positive, and else 0."""
    return sizes.derive("min", sizes.derive("max", size, 0), 1)


def number(builder: Builder, size: Size) -> ir.Value:
    """`size` as a float32 vector of one element, which the device writes in one launch."""
    if isinstance(size, int):
        return builder.constant([size])
    return numbers(builder, size, size + 1)


def numbers(builder: Builder, start: Size, stop: Size, step: int = 1) -> ir.Value:
    ends = (builder.cast(builder.scalar(each), FLOAT) for each in (start, stop))
    return builder.op("Range", *ends, builder.constant(step))


def real_before(builder: Builder, reading: Reading) -> ir.Value:
    """Return [batch, width]: how many real tokens stand before each column.

    On CUDA this takes 20 microseconds for each thousand columns, so most decoders do without it.
    """
    real = builder.cast(reading.is_real, FLOAT)
    return builder.op("CumSum", real, builder.scalar(1), exclusive=1)


def largest(builder: Builder, backend: Backend, value: ir.Value, axis: int) -> ir.Value:
    """ReduceMax of a tensor that may be empty. Where that fails, doubles send it to the host."""
    if backend.has_feature(EMPTY_REDUCTION):
        return builder.along("ReduceMax", value, axis)
    wide = builder.cast(value, ir.DataType.DOUBLE)
    return builder.cast(builder.along("ReduceMax", wide, axis), FLOAT)


def from_length(builder: Builder, past: ir.Value, tokens: Tokens, capacity: int) -> Fill:
    """`past` is a vector of one integer. Counts that would leave the buffer are kept within it."""
    columns = builder.op("Add", builder.range(tokens.length), past)
    within = builder.op("Relu", builder.cast(past, FLOAT))
    within = builder.op("Min", within, number(builder, capacity - tokens.length))
    by_row = builder.op("Expand", within, builder.shape((tokens.batch, 1)))
    return Fill(columns, by_row, number(builder, tokens.length))


class MaskReader:
    """The new tokens end with the mask or, if it is filled up with zeros, with its last real one.

    A mask is filled up if it is as wide as the cache, unless positions show otherwise.
    """

    def __init__(
        self, builder: Builder, backend: Backend, mask: TokenMask, tokens: Tokens, capacity: int
    ) -> None:
        self._largest = functools.partial(largest, builder, backend)
        self._builder, self._tokens, self._capacity = builder, tokens, capacity
        _, self._width = mask.tensor.view.shape
        self._is_narrow = indicator(capacity - self._width)
        flags = builder.converted(mask.tensor.view, mask.tensor.dtype, BOOL)
        self._is_real = flags if mask.visible else builder.op("Not", flags)
        self._real = builder.cast(self._is_real, FLOAT)
        self._total = builder.sum(self._real, 1)
        self._steps = builder.op("Range", *map(builder.scalar, (-tokens.length, 0, 1)))
        self._numbered = builder.op("Mul", self._real, self._column_numbers())
        self._last = builder.op("ReduceMax", self._numbered, keepdims=0)

    def fill(self, positions: ir.Value | None) -> Fill:
        """`positions` are float32, of [batch or 1, length]."""
        builder, length = self._builder, self._tokens.length
        earliest = length + self._is_narrow * (self._width - length)
        end, evidence = builder.op("Max", self._last, number(builder, earliest)), None
        if positions is not None:
            end, evidence = self._confirmed_end(end, positions)
        columns = builder.op("Add", self._steps, builder.cast(end, INT64))
        real = builder.op("Gather", self._real, columns, axis=1)
        past, slots = self._places(real, self._total, 1)
        reading = Reading(self._width, self._is_real, real, slots, self._last, evidence)
        return Fill(columns, past, builder.sum(real, 1), reading)

    def _places(self, real: ir.Value, total: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
        """Return the past, and the slot of each new token. No real token follows the new ones."""
        builder = self._builder
        past = builder.op("Sub", total, builder.sum(real, axis))
        if self._tokens.length == 1:
            return past, past
        before = builder.op("CumSum", real, builder.scalar(axis), exclusive=1)
        return past, builder.op("Add", past, before)

    def _column_numbers(self) -> ir.Value:
        """Return 1 to the width, through a node that fails on the host if the mask does not fit."""
        builder, length = self._builder, self._tokens.length
        excess = sizes.derive("max", self._width - self._capacity, 0)
        problem = TOO_WIDE
        if self._tokens.batch == 1:
            # The operator would take a prompt of the whole capacity to have no holes.
            excess += sizes.derive("max", length + 1 - self._capacity, 0)
            problem += ", or the prompt fills it"
        lack = builder.scalar(sizes.derive("max", length - self._width, 0))
        stop = builder.scalar(self._width + 1)
        for amount, message in (
            (builder.scalar(excess), problem),
            (lack, "the attention mask is narrower than the new tokens"),
        ):
            stop = builder.op("Add", stop, builder.zero_or_failure(amount, message))
        one = builder.constant(1)
        return builder.op("Range", one, builder.cast(stop, FLOAT), one)

    def _confirmed_end(self, default: ir.Value, positions: ir.Value) -> tuple[ir.Value, Evidence]:
        """Return the first likely end that fits the positions, or else `default`."""
        builder, length = self._builder, self._tokens.length
        is_open = indicator(self._width - length)
        is_chunk = is_open * indicator(length - 1)
        count = sizes.derive("max", is_open * self._is_narrow, is_chunk)
        by_width = numbers(builder, self._width, self._width + is_chunk)
        by_last = builder.op("Max", self._last, numbers(builder, length, length + count))
        in_padding = self._ends_in_padding(positions, is_chunk)
        ends = builder.op("Concat", by_width, by_last, in_padding, axis=0)
        errors, doubt = self._misfits(ends, positions, count)
        misfits = builder.op("Add", builder.op("Min", *errors), doubt)
        choice = builder.op(
            "ArgMin", builder.op("Concat", builder.constant([0.5]), misfits, axis=0)
        )
        end = builder.op("Gather", builder.op("Concat", default, ends, axis=0), choice)
        fits = [
            builder.op("Less", builder.op("Add", e, doubt), builder.constant(0.2)) for e in errors
        ]
        return end, Evidence(choice, self._conflict(ends, *fits))

    def _conflict(self, ends: ir.Value, by_count: ir.Value, by_column: ir.Value) -> ir.Value:
        """Return [1, pairs of ends]: how far apart those are that fit in the two ways."""
        builder, upright = self._builder, self._builder.shape((-1, 1))
        gaps = builder.op("Abs", builder.op("Sub", builder.op("Reshape", ends, upright), ends))
        both = builder.op("And", builder.op("Reshape", by_count, upright), by_column)
        conflict = builder.op("Where", both, gaps, builder.constant(0))
        return builder.op("Reshape", conflict, builder.shape((1, -1)))

    def _misfits(
        self, ends: ir.Value, positions: ir.Value, count: Size
    ) -> tuple[list[ir.Value], ir.Value]:
        """For each end: how far the positions are from counting real tokens, and the columns.

        Also how unlikely it is otherwise. `count` is 0 if there are no `ends`, and else 1.
        """
        builder, length, one = self._builder, self._tokens.length, self._builder.constant(1)
        by_end = builder.op("Reshape", builder.cast(ends, INT64), builder.shape((-1, 1)))
        columns = builder.op("Add", by_end, self._steps)
        real = builder.op("Gather", self._real, columns, axis=1)  # [batch, end, length]
        total = builder.op("Reshape", self._total, builder.shape((0, 1, 1)))
        real_past, slots = self._places(real, total, 2)
        given = builder.op("Reshape", positions, builder.shape((0, 1, -1)))

        def worst(value: ir.Value) -> ir.Value:
            by_end = self._largest(self._largest(value, 2), 0)
            return builder.op("Reshape", by_end, builder.shape((-1,)))

        by_count, by_column = (
            builder.op("Abs", builder.op("Sub", each, given))
            for each in (slots, builder.cast(columns, FLOAT))
        )
        # A run holds a real token. Between two ends that fit, so does the past.
        past = builder.op("Sub", ends, numbers(builder, length, length + count))
        has_real_past = builder.op("Min", worst(real_past), one)
        is_odd = builder.op("Min", past, builder.op("Sub", one, has_real_past))
        is_empty = builder.op("Sub", one, worst(real))
        doubt = builder.op("Add", is_empty, builder.op("Mul", is_odd, builder.constant(0.25)))
        return [worst(builder.op("Mul", real, by_count)), worst(by_column)], doubt

    def _ends_in_padding(self, positions: ir.Value, count: Size) -> ir.Value:
        """Return `count` times the two ends after the last real token that positions suggest."""
        builder, length = self._builder, self._tokens.length
        some = builder.op("Reshape", numbers(builder, 0, count), builder.shape((-1, 1, 1)))
        given, real, numbered = (
            builder.op("Add", some, each) for each in (positions, self._real, self._numbered)
        )
        # If they count real tokens, each row's last one is the first with its position.
        newest = builder.op("Sub", builder.sum(real, 2), builder.constant(1))
        is_newest = builder.cast(builder.op("Equal", given, newest), FLOAT)
        following = numbers(builder, length - 1, length - 1 - count * length, -1)
        following = builder.op("Reshape", following, builder.shape((-1, 1, length)))
        padding = self._largest(builder.op("Mul", is_newest, following), 2)
        # A narrow mask may as well be unfilled, and its run nothing but padding.
        most = numbers(builder, length - self._is_narrow, length - self._is_narrow + count)
        most = builder.op("Reshape", most, builder.shape((-1, 1, 1)))
        padding = builder.op(
            "Where", builder.op("Less", padding, most), padding, builder.constant(0)
        )
        by_count = builder.op("Add", self._largest(numbered, 2), padding)
        by_column = builder.op("Add", self._largest(given, 2), builder.constant(1))
        ends = [self._largest(each, 1) for each in (by_count, by_column)]
        limits = (numbers(builder, each, each + count) for each in (length, self._width))
        joined = builder.op("Reshape", builder.op("Concat", *ends, axis=0), builder.shape((-1,)))
        return builder.op("Min", builder.op("Max", joined, next(limits), self._last), next(limits))
