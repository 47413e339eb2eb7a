"""How full a shared cache is in each run, computed on the device.

A decoder tells that through its attention mask. One without a mask tells it through its
positions, or through an input that this pass adds.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.layout import Tokens


class Fill(NamedTuple):
    columns: ir.Value  # [length]: how many tokens, padding included, stand before each new one.
    real_past: ir.Value  # [batch]: how many slots each row has filled before the run.
    real_new: ir.Value | None  # [batch, length]: 1 at the new tokens that are real. None: all are.
    # Booleans of one element. Each is true if the inputs are of a kind that cannot be served.
    problems: list[ir.Value]


def from_length(builder: Builder, past: ir.Value, tokens: Tokens, capacity: int) -> Fill:
    """`past` is a vector of one integer. Counts that would leave the buffer are kept within it."""
    room = builder.on_device(capacity - tokens.length)
    columns = builder.op("Add", builder.range(tokens.length), past)
    within = builder.op("Min", builder.op("Max", past, builder.constant(0, INT64)), room)
    is_outside = builder.op("Not", builder.op("Equal", within, past))
    by_row = builder.op("Expand", builder.cast(within, FLOAT), builder.shape((tokens.batch,)))
    return Fill(columns, by_row, None, [is_outside])


class MaskReader:
    """Reads an attention mask of [batch, width]. Its counts are exact in float32.

    The mask either ends with the new tokens, or is filled up with zeros after them.
    """

    def __init__(self, builder: Builder, mask: TokenMask, tokens: Tokens, capacity: int) -> None:
        self._builder, self._mask, self._tokens, self._capacity = builder, mask, tokens, capacity
        _, self._width = mask.tensor.view.shape
        is_real = builder.converted(mask.tensor.view, mask.tensor.dtype, BOOL)
        self._real = builder.cast(is_real if mask.visible else builder.op("Not", is_real), FLOAT)
        self._steps = builder.op("Range", *map(builder.scalar, (-tokens.length, 0, 1)))

    def fill(self, positions: View | None, window: int | None) -> Fill:
        builder = self._builder
        numbers = builder.op("Range", *map(builder.scalar, (1, self._width + 1, 1)))
        numbered = builder.op("Mul", self._real, builder.cast(numbers, FLOAT))
        lasts = builder.reduce("ReduceMax", numbered, 1)  # Where each row's real tokens end.
        ends = self._likely_ends(lasts)
        end = ends[0] if positions is None else self._agreeing_end(ends, lasts, positions)
        columns = builder.op("Add", self._steps, builder.cast(end, INT64))
        new = builder.op("Gather", self._real, columns, axis=1)
        before = builder.op("Sub", builder.sum(self._real, 1), builder.sum(new, 1))
        return Fill(columns, self._flat(before), new, self._problems(end, window))

    def quick_fill(self, positions: View, window: int | None) -> Fill:
        """The same in half the launches, for positions that count each row's real tokens.

        The new tokens are taken to end with the mask's last real one. Where that is wrong, either
        the positions disagree, or a run of several tokens onto a past seems to hold padding.
        """
        builder, length, one = self._builder, self._tokens.length, self._builder.scalar(1)
        numbers = builder.op("Range", one, builder.op("Add", self._width_or_failure(), one), one)
        numbered = builder.op("Mul", self._real, builder.cast(numbers, FLOAT))
        last = builder.cast(builder.op("ReduceMax", numbered, keepdims=0), INT64)
        end = builder.op("Max", last, builder.on_device(length))
        columns = builder.op("Add", self._steps, end)
        counted = builder.op("CumSum", self._real, one, exclusive=1)
        new, expected = (builder.op("Gather", v, columns, axis=1) for v in (self._real, counted))
        before = builder.slice(expected, 1, 0, 1)
        errors = builder.op("Sub", expected, builder.cast(builder.view(positions), FLOAT))
        is_chunk = self._number(sizes.derive("min", length - 1, 1))
        # At a real token, its position counts. At padding, the past of a run of several tokens.
        wrong = builder.op(
            "Where", builder.cast(new, BOOL), errors, builder.op("Mul", before, is_chunk)
        )
        is_wrong = builder.cast(builder.sum(builder.op("Abs", wrong)), BOOL)
        problems = [is_wrong, *self._problems(builder.cast(end, FLOAT), window)]
        return Fill(columns, self._flat(before), new, problems)

    def _problems(self, end: ir.Value, window: int | None) -> list[ir.Value]:
        problems = [self._has_holes_in_reach(end, window)] if window else []
        if self._mask.tensor.dtype.is_floating_point():
            problems += filter(None, [order.holds_other_numbers(self._builder, self._mask)])
        return problems

    def _flat(self, value: ir.Value) -> ir.Value:
        return self._builder.op("Reshape", value, self._builder.shape((-1,)))

    def _number(self, size: Size) -> ir.Value:
        return self._builder.cast(self._builder.on_device(size), FLOAT)

    def _width_or_failure(self) -> ir.Value:
        """Return the width, through a node that fails on the host if it exceeds the capacity."""
        builder = self._builder
        excess = sizes.derive("max", self._width - self._capacity, 0)
        problem = "the attention mask is wider than the shared cache"
        if self._tokens.batch == 1:
            # The operator would take a prompt of the whole capacity to have no holes.
            excess += sizes.derive("max", self._tokens.length + 1 - self._capacity, 0)
            problem += ", or the prompt fills it"
        width = builder.op("Gather", builder.shape((self._width,)), builder.scalar(excess))
        name_failure(width, problem)
        return width

    def _checked_width(self) -> ir.Value:
        builder, width, one = self._builder, self._width_or_failure(), self._builder.scalar(1)
        return builder.cast(builder.op("Range", width, builder.op("Add", width, one), one), FLOAT)

    def _likely_ends(self, lasts: ir.Value) -> list[ir.Value]:
        """Return where the new tokens end if nothing else is known, and if the mask is filled up.

        A mask narrower than the cache ends with the new tokens, unless none of those is real.
        """
        builder, length = self._builder, self._tokens.length
        last = builder.op("ReduceMax", lasts, keepdims=0)
        if_filled = builder.op("Max", last, self._number(length))
        is_narrow = sizes.derive("min", sizes.derive("max", self._capacity - self._width, 0), 1)
        reaches_the_end = builder.op(
            "Greater", last, self._number(self._width - is_narrow * length)
        )
        return [builder.op("Where", reaches_the_end, self._checked_width(), if_filled), if_filled]

    def _agreeing_end(self, ends: list[ir.Value], lasts: ir.Value, positions: View) -> ir.Value:
        """Return the first end at which the positions count the real tokens, or else the first.

        Besides `ends`, the new tokens may end in padding, after the last real token.
        """
        builder = self._builder
        counted = builder.op("CumSum", self._real, builder.scalar(1), exclusive=1)
        given = builder.cast(builder.view(positions), FLOAT)
        candidates = builder.op("Concat", *ends, self._end_in_padding(lasts, given), axis=0)
        by_candidate = builder.op(
            "Reshape", builder.cast(candidates, INT64), builder.shape((-1, 1))
        )
        columns = builder.op("Add", by_candidate, self._steps)
        # These are [batch, candidate, length].
        real, expected = (builder.op("Gather", v, columns, axis=1) for v in (self._real, counted))
        given = builder.op("Reshape", given, builder.shape((0, 1, -1)))
        errors = builder.op("Mul", real, builder.op("Abs", builder.op("Sub", expected, given)))
        worst = builder.reduce("ReduceMax", builder.reduce("ReduceMax", errors, 2), 0)
        is_wrong = self._flat(builder.op("Min", worst, builder.constant(1)))
        is_wrong = builder.op("Max", is_wrong, self._follows_only_padding(candidates, expected))
        return builder.op("Gather", candidates, builder.op("ArgMin", is_wrong))

    def _follows_only_padding(self, ends: ir.Value, counted: ir.Value) -> ir.Value:
        """Return 1 for each end that leaves a past without a real token, and else 0 or less."""
        builder = self._builder
        past = builder.op("Sub", ends, self._number(self._tokens.length))
        real_past = self._flat(builder.reduce("ReduceMax", builder.slice(counted, 2, 0, 1), 0))
        return builder.op("Min", past, builder.op("Sub", builder.constant(1), real_past))

    def _end_in_padding(self, lasts: ir.Value, positions: ir.Value) -> ir.Value:
        """Return the end, if each row's last real token is the first new one with its position."""
        builder, length = self._builder, self._tokens.length
        newest = builder.op("Sub", builder.sum(self._real, 1), builder.constant(1))
        is_newest = builder.cast(builder.op("Equal", positions, newest), FLOAT)
        following = builder.op("Range", *map(builder.scalar, (length - 1, -1, -1)))
        padding = builder.op("Mul", is_newest, builder.cast(following, FLOAT))
        # A run that starts the sequence ends at its own length, whatever its positions are.
        firsts = builder.slice(positions, 1, 0, 1)
        has_past = builder.op(
            "Min", builder.op("ReduceMax", firsts, keepdims=0), builder.constant(1)
        )
        padding = builder.op("Mul", builder.reduce("ReduceMax", padding, 1), has_past)
        end = builder.op("ReduceMax", builder.op("Add", lasts, padding), keepdims=0)
        return builder.op(
            "Min", builder.op("Max", end, self._number(length)), self._checked_width()
        )

    def _has_holes_in_reach(self, end: ir.Value, window: int) -> ir.Value:
        """The original's window counts padding between real tokens, and the buffer's does not."""
        builder, one = self._builder, self._builder.scalar(1)
        before, after = (builder.op("CumSum", self._real, one, reverse=each) for each in (0, 1))
        is_padding = builder.op("Sub", builder.constant(1), self._real)
        holes = builder.op("ReduceMax", builder.op("Min", before, after, is_padding), keepdims=0)
        is_long = builder.op("Greater", end, builder.constant(window))
        return builder.op("And", is_long, builder.cast(holes, BOOL))


def name_failure(value: ir.Value, message: str) -> None:
    """onnxruntime's error names the node that failed, so the name can say why."""
    if (node := value.producer()) and message not in str(node.name):
        node.name = f"{node.name}: {message}"
