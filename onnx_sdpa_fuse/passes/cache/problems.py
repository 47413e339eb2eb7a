"""The runs that a shared cache cannot serve, which only their numbers give away.

The CPU fails on them, and names the cause. A GPU cannot, so the rows concerned become NaN.
"""

import functools
import math

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.passes.cache.fill import Evidence, Fill, Reading, indicator, largest, numbers
from onnx_sdpa_fuse.passes.cache.windows import first_visible
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens.layout import Tokens

_PROBED_CHANNELS = 4
_TRACE = 8  # Times the type's smallest number, so that some of it outlasts a rotation.


class Problems:
    """Collects amounts of [batch, any], each of which is 0 in the rows that are served."""

    def __init__(
        self, builder: Builder, backend: Backend, fill: Fill, tokens: Tokens, capacity: int
    ) -> None:
        self._largest = functools.partial(largest, builder, backend)
        self._builder, self._fill, self._tokens, self._capacity = builder, fill, tokens, capacity
        self._amounts: dict[str, ir.Value] = {}

    def add(self, cause: str, amount: ir.Value) -> None:
        earlier = self._amounts.get(cause, amount)
        is_new = earlier is amount
        self._amounts[cause] = amount if is_new else self._builder.op("Add", earlier, amount)

    def wrong_rows(self, *, fails: bool) -> ir.Value:
        """Return booleans of [batch, 1]. With `fails`, the CPU raises an error in their place."""
        builder = self._builder
        amounts = [self._failing(e, cause) if fails else e for cause, e in self._amounts.items()]
        total = (
            builder.sum(builder.op("Concat", *amounts, axis=1), 1) if amounts[1:] else amounts[0]
        )
        return builder.cast(total, BOOL)

    def _failing(self, amount: ir.Value, cause: str) -> ir.Value:
        builder = self._builder
        zero = builder.zero_or_failure(builder.cast(builder.cast(amount, BOOL), INT64), cause)
        return builder.op("Add", amount, builder.cast(zero, FLOAT))

    def check_length(self, given: ir.Value) -> None:
        builder = self._builder
        change = builder.op("Sub", self._fill.past, builder.cast(given, FLOAT))
        self.add("the new tokens would leave the shared cache", builder.op("Abs", change))

    def check_numbers(self, mask: TokenMask) -> None:
        builder, tensor = self._builder, mask.tensor
        flags = builder.cast(builder.converted(tensor.view, tensor.dtype, BOOL), FLOAT)
        change = builder.op("Sub", builder.converted(tensor.view, tensor.dtype, FLOAT), flags)
        self.add("the attention mask holds other numbers than 0 and 1", builder.op("Abs", change))

    def check_positions(self, reading: Reading, given: ir.Value, kept: ir.Value) -> None:
        """`kept` are the positions that are `given`, moved into the tables of angles."""
        builder = self._builder
        change = builder.op("Abs", builder.op("Sub", given, kept))
        cause = "a position is negative, or not below the capacity of the shared cache"
        self.add(cause, builder.op("Mul", change, reading.real))

    def check_window(self, reading: Reading, window: int) -> None:
        """The original's window counts padding between real tokens, and the operator's does not."""
        builder = self._builder
        own = builder.op("Relu", builder.op("Sub", reading.slots, builder.constant(window - 1)))
        wanted = first_visible(builder, reading, self._fill.columns, window)
        cause = f"a full sliding window of {window} holds padding between real tokens"
        self.add(cause, builder.op("Mul", builder.op("Sub", wanted, own), reading.real))

    def check_sees_a_key(self, sees_a_key: ir.Value) -> None:
        builder = self._builder
        is_blind = builder.op("Reshape", builder.op("Not", sees_a_key), builder.shape((-1, 1)))
        cause = "a padded token sees no real one, and would enter a state; start with a real token"
        self.add(cause, builder.cast(is_blind, FLOAT))

    def check_against_the_cache(
        self, reading: Reading, keys: ir.Value, has_a_known_end: bool
    ) -> None:
        """`keys` is the buffer of the layer whose new tokens get the `mark`."""
        builder, past = self._builder, self._fill.past
        cut = [builder.shape(each) for each in ((0, 0), (1, _PROBED_CHANNELS), (1, 3))]
        probed = builder.op("Abs", builder.cast(builder.op("Slice", keys, *cut), FLOAT))
        by_slot = builder.op("Reshape", builder.sum(probed, 3), builder.shape((0, -1)))
        newest = self._is_written(by_slot, builder.op("Sub", past, builder.constant(1)))
        cause = "the attention mask counts a token that is not in the shared cache"
        self.add(cause, builder.op("Where", newest, builder.constant(0), past))
        if self._tokens.length != 1 and not has_a_known_end:
            self._check_end(reading, by_slot)
        if reading.evidence is not None:
            self._check_evidence(reading, reading.evidence, by_slot)

    def _is_written(self, by_slot: ir.Value, slots: ir.Value) -> ir.Value:
        """A slot that holds NaN counts as empty, so that NaN outlasts a sliding window."""
        return self._builder.op("Greater", self._held(by_slot, slots), self._builder.constant(0))

    def _held(self, by_slot: ir.Value, slots: ir.Value) -> ir.Value:
        return self._builder.op("GatherElements", by_slot, self._builder.cast(slots, INT64), axis=1)

    def _check_end(self, reading: Reading, by_slot: ir.Value) -> None:
        """A run that ends in padding, under a filled mask, looks like one that starts earlier.

        That one would overwrite the newest tokens. So would a run that takes some back.
        """
        builder, length, width = self._builder, self._tokens.length, reading.width
        is_filled = 1 - indicator(self._capacity - width)
        count: Size = is_filled * indicator(length - 1) * indicator(width - length)
        past, new = (builder.slice(each, 1, 0, count) for each in (self._fill.past, self._fill.new))
        last = builder.op("Add", reading.last, numbers(builder, 0, count))
        newest = builder.op("Sub", builder.op("Add", past, new), builder.constant(1))
        may_be_full = builder.op(
            "Greater", last, numbers(builder, width - length, width - length + count)
        )
        overwrites = self._is_written(by_slot, past)
        goes_on = builder.op("Not", self._is_written(by_slot, newest))
        # If the mask is not filled up at all, the earlier start may only take in padding.
        firsts = self._largest(builder.slice(reading.real, 1, 0, count), 0)
        has_past = builder.op("Min", self._largest(past, 0), builder.constant(1))
        may_differ = builder.op("Or", overwrites, builder.op("Less", firsts, has_past))
        is_doubtful = builder.op(
            "Or", builder.op("And", overwrites, goes_on), builder.op("And", may_be_full, may_differ)
        )
        flags = [builder.op("Less", last, numbers(builder, width, width + count))]
        if reading.evidence is not None:
            choice = builder.slice(reading.evidence.choice, 0, 0, count)
            flags.append(builder.op("Not", builder.cast(choice, BOOL)))
        for flag in flags:
            is_doubtful = builder.op("And", is_doubtful, flag)
        cause = (
            "under a mask as wide as the shared cache, the run may end in padding or overwrite"
            " tokens; pass a narrower mask, or buffers of zeros"
        )
        amount = builder.op("Where", is_doubtful, new, builder.constant(0))
        self._add_for_all_rows(cause, self._largest(amount, 0))

    def _add_for_all_rows(self, cause: str, amount: ir.Value) -> None:
        """All rows share one reading of the mask."""
        builder = self._builder
        self.add(cause, builder.op("Expand", amount, builder.shape((self._tokens.batch, 1))))

    def _check_evidence(self, reading: Reading, evidence: Evidence, by_slot: ir.Value) -> None:
        builder, width = self._builder, reading.width
        cause = "the positions fit two readings of the attention mask; do not fill it up"
        self._add_for_all_rows(cause, evidence.conflict)
        # A run of nothing but padding looks like the last real tokens again, under a filled mask.
        length = self._tokens.length
        count = indicator(self._capacity - width) * indicator(width - length)
        past, new = (builder.slice(each, 1, 0, count) for each in (self._fill.past, self._fill.new))
        zero, end = builder.constant(0), builder.op("Add", past, new)
        held, following = (
            self._held(by_slot, e) for e in (builder.op("Sub", end, builder.constant(1)), end)
        )
        # How many more columns than new tokens follow the last real one.
        gap = builder.op(
            "Sub", numbers(builder, width - length, width - length + count), reading.last
        )
        is_newest = builder.op(
            "And", builder.op("Greater", held, zero), builder.op("Equal", following, zero)
        )
        is_first = builder.op("And", is_newest, builder.op("Equal", gap, zero))
        is_nan = builder.op("Not", builder.op("Equal", held, held))
        is_later = builder.op("And", is_nan, builder.op("Greater", gap, zero))
        cause = "the run may be nothing but padding, or may take back its tokens; leave it out"
        self.add(cause, builder.op("Where", builder.op("Or", is_first, is_later), new, zero))


def mark(
    builder: Builder, wrong_rows: ir.Value, dtype: ir.DataType, is_key: ArrayLike = False
) -> ir.Value:
    """Return [batch, 1, 1 or channels], to be added to a layer's new tokens.

    It is NaN in the wrong rows. In the others it tells a key of zeros from an empty slot, and is
    too small to move a score. A value gets nothing, as a later norm would blow up any amount.
    """
    trace = builder.constant(
        np.multiply(is_key, max(_TRACE * float(dtype.tiny) * dtype.eps, 1e-30)), dtype
    )
    flags = builder.op("Reshape", wrong_rows, builder.shape((-1, 1, 1)))
    return builder.op("Where", flags, builder.constant(math.nan, dtype), trace)
