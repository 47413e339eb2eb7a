"""Where each channel of a value comes from, through the nodes that only move channels about."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import axis_map
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges, split_lengths
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label, operand, operands
from onnx_sdpa_fuse.graph.tensors import INT64, Array, stored_array, stored_tensor
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

_MOST_CHANNELS = 1024
_MOST_STEPS = 24
_LARGEST_TABLE = 2**25
_UNIFORM = operators.CASTS | {"Identity", "Cos", "Sin"}


@dataclass(frozen=True)
class ChannelOrigin:
    """`sign` times one channel of `base`, after the nodes in `history`."""

    base: ir.Value
    channel: int
    sign: int = 1
    history: tuple[object, ...] = ()

    def __neg__(self) -> "ChannelOrigin":
        return ChannelOrigin(self.base, self.channel, -self.sign, self.history)

    def after(self, step: object) -> "ChannelOrigin":
        return ChannelOrigin(self.base, self.channel, 1, (*self.history, self.sign, step))


@dataclass(frozen=True)
class ChannelTracer:
    """The channels are the last axes of a value. Equal origins hold equal numbers.

    For a table, origins also pass through nodes that treat all channels alike. Otherwise they end
    at a cut of the width `whole`, such as the query's third of a packed projection.
    """

    facts: Facts
    is_table: bool = False
    whole: Size = 0

    def of(self, value: ir.Value, axes: int, steps: int = 0) -> Array:
        """An array in the shape of the last `axes` axes of `value`."""
        key, answers = (self, value, axes, steps), self.facts.equalities.answers
        if key not in answers:  # Each reading of a rotation asks about the same few values.
            answers[key] = self._origins(value, axes, steps)
        origins: Array = answers[key]
        return origins

    def _origins(self, value: ir.Value, axes: int, steps: int) -> Array:
        shape = self._channels(value, axes)
        node = value.producer()
        with contextlib.suppress(UnprovenError):
            if node is not None and steps < _MOST_STEPS and stored_tensor(value) is None:
                found = self._through(node, value, axes, steps + 1)
                return np.broadcast_to(found, shape)
        base = self.facts.original(value)
        origins = [
            ChannelOrigin(base, channel) for channel in self._distinct(value, math.prod(shape))
        ]
        return np.array(origins, object).reshape(shape)

    def _channels(self, value: ir.Value, axes: int) -> tuple[int, ...]:
        shape = (1,) * axes + self.facts.shape(value)
        static = tuple(size for size in shape[len(shape) - axes :] if isinstance(size, int))
        if len(static) != axes or math.prod(static) > _MOST_CHANNELS:
            raise UnprovenError(f"'{value.name}' has no small, fixed number of channels")
        return static

    def _distinct(self, value: ir.Value, count: int) -> Iterable[int]:
        """In a stored table, the first of the channels that are equal stands for all of them."""
        table = stored_array(value, _LARGEST_TABLE) if self.is_table else None
        if table is None:
            return range(count)
        first: dict[bytes, int] = {}
        columns = enumerate(table.reshape(-1, count).T)
        return [first.setdefault(column.tobytes(), at) for at, column in columns]

    def _through(self, node: ir.Node, value: ir.Value, axes: int, steps: int) -> Array:
        facts, source, name = self.facts, operand(node), kind(node)
        rows = facts.shape(value)[: max(0, facts.rank(value) - axes)]
        inner = self._source_axes(node, value, axes)
        moves_rows = facts.shape(source)[: max(0, facts.rank(source) - inner)] != rows
        is_float = (facts.dtype(source) or INT64).is_floating_point()
        if not is_float or (moves_rows and not self.is_table):
            raise UnprovenError(f"{label(node)} moves tokens")
        found = self.of(source, inner, steps)
        if name in operators.RESHAPES | {"Expand"}:
            found = found if name == "Expand" else found.reshape(self._channels(value, axes))
        elif name == "Neg":
            found = -found
        elif name in (*operators.CUTS, "Concat", "Tile"):
            found, moves_rows = self._selected(node, value, found, steps)
        elif self.is_table and self._is_uniform(node, axes):
            moves_rows = True
        elif name not in (*operators.CASTS, "Identity"):
            raise UnprovenError(f"{label(node)} computes")
        step = self._step(node, value)
        return (
            np.vectorize(lambda origin: origin.after(step), [object])(found)
            if moves_rows
            else found
        )

    def _step(self, node: ir.Node, value: ir.Value) -> object:
        """A key that is equal for nodes that do the same to the rows of equal channels."""
        if kind(node) == "Gather" and operand(node, 1) in self.facts.constants:
            with contextlib.suppress(UnprovenError):
                return (
                    self.facts.axis(node),
                    self.facts.size(operand(node, 1)),
                    self.facts.rank(value),
                )
        return self.facts.original(node.outputs[0]) if kind(node) != "Split" else value

    def _source_axes(self, node: ir.Node, value: ir.Value, axes: int) -> int:
        """How many of its input's last axes give the last `axes` axes of `value`."""
        source, shape = self.facts.shape(operand(node)), self.facts.shape(value)
        if kind(node) == "Gather" and self.facts.axis(node) >= len(shape) - axes:
            return axes + len(source) - len(shape)
        if kind(node) not in operators.RESHAPES:
            return axes
        count = math.prod(self._channels(value, axes))
        for inner in (axes + len(source) - len(shape), *range(len(source) + 1)):
            if 0 <= inner <= len(source) and sizes.product(source[len(source) - inner :]) == count:
                return inner
        raise UnprovenError(f"{label(node)} mixes channels with tokens")

    def _is_uniform(self, node: ir.Node, axes: int) -> bool:
        if kind(node) == "Transpose":
            rank, kept = self.facts.rank(operand(node)), axis_map(node, 0, self.facts)
            return all(kept.get(axis) == axis for axis in range(rank - axes, rank))
        is_scaling = kind(node) == "Mul" and self.facts.number(operand(node, 1)) is not None
        return is_scaling or kind(node) in _UNIFORM

    def _selected(
        self, node: ir.Node, value: ir.Value, found: Array, steps: int
    ) -> tuple[Array, bool]:
        """The origins after a cut, Concat or Tile, and whether that also selects among the rows."""
        facts, rank = self.facts, self.facts.rank(operand(node))
        first = rank - found.ndim
        if kind(node) == "Tile":
            counts = facts.sizes(operand(node, 1))
            repeats_rows = any(count != 1 for count in counts[:first])
            return np.tile(found, _numbers(counts[first:])), repeats_rows
        if kind(node) == "Slice":
            ranges = slice_ranges(node, facts)
            for axis, (start, _, step) in ((a, r) for a, r in ranges.items() if a >= first):
                start, step, count = _numbers([start, step, facts.shape(value)[axis]])
                found = found.take(start + step * np.arange(count), axis - first)
            return self._cut(found, any(axis < first for axis in ranges))
        axis = facts.axis(node) - first
        if kind(node) == "Concat":
            if axis < 0:
                raise UnprovenError(f"{label(node)} joins tokens")
            parts = [self.of(each, found.ndim, steps) for each in operands(node)]
            return np.concatenate(parts, axis), False
        if axis < 0:
            return self._cut(found, True)
        if kind(node) == "Gather":
            picks = np.reshape(facts.integers(operand(node, 1)), facts.data(operand(node, 1)).shape)
            return self._cut(np.asarray(found.take(picks, axis, mode="wrap")), False)
        lengths, at = _numbers(split_lengths(node, facts)), node.outputs.index(value)
        return self._cut(found.take(sum(lengths[:at]) + np.arange(lengths[at]), axis), False)

    def _cut(self, found: Array, moves_rows: bool) -> tuple[Array, bool]:
        if not self.is_table and (moves_rows or found.size == self.whole):
            raise UnprovenError("the origins end at this cut")
        return found, moves_rows


def _numbers(found: Iterable[Size | None]) -> list[int]:
    numbers = list(found)
    if not all(isinstance(each, int) for each in numbers):
        raise UnprovenError("the channels are chosen at run time")
    return [each for each in numbers if isinstance(each, int)]
