"""Rotary tables in which each frequency follows one of three positions: time, height or width.

An export computes whole tables for each of the three axes, and then picks channels from them by
Splits and Concats, or by Scatters. MRotaryEmbedding does the picking itself. Its tables here have
a row for each axis of each token of the run, so no position is too large for them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import INT64, Array
from onnx_sdpa_fuse.passes.feeders.copied_axes import one_slice
from onnx_sdpa_fuse.passes.feeders.rotations import Table
from onnx_sdpa_fuse.passes.feeders.selections import Step, sample_shape, selection_of
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View, base_value

_AXES = 3
_RUNS, _ALTERNATING = 0, 1


class Picked(NamedTuple):
    """A table whose pair `i` is channel `channels[i]` of `source`, for the position `axes[i]`."""

    source: ir.Value
    # Its axes for the three, the batch, the tokens and the channels; None where it is broadcast.
    order: tuple[int, int | None, int | None, int]
    steps: tuple[Step, ...]
    axes: tuple[int, ...]
    channels: tuple[int, ...]

    def table(self, builder: Builder, view: View, dtype: ir.DataType) -> Table:
        """Return the channels of `view`, which is the source, with rows for each of its axes."""
        view = view.with_axes(() if at is None else view.axes[at] for at in self.order)
        value, shape = builder.view(view), (*view.shape[:-1], len(self.channels))
        if self.channels != tuple(range(len(self.channels))) or shape != view.shape:
            value = builder.op("Gather", value, builder.constant(self.channels, INT64), axis=3)
        for step in self.steps:
            value = step.emit(builder, value)
        return Table(View.of(value, shape), dtype, tuple(range(len(self.channels))))


def picked_table(table: Table, facts: Facts) -> Picked | None:
    """Return None unless each channel of `table` is taken from one of three tables."""
    try:
        selection = selection_of(base_value(table.view), facts)
        numbers = _by_token(selection.numbers, table.view)[..., list(table.channels)]
    except UnprovenError:
        return None
    shape = facts.shape(selection.source)
    indices = np.unravel_index(numbers, sample_shape(shape)) if shape else ()
    tokens = [_following(side, indices, shape, table.view.shape) for side in (0, 1)]
    others = [at for at, size in enumerate(shape) if size != 1 and at not in tokens]
    others.sort(key=lambda at: shape[at] != _AXES)
    if len(others) != 2 or shape[others[0]] != _AXES or not isinstance(shape[others[1]], int):
        return None
    if any((indices[at] != indices[at][0, 0]).any() for at in others):
        return None
    axes, channels = (tuple(indices[at][0, 0].tolist()) for at in others)
    return Picked(
        selection.source,
        (others[0], tokens[0], tokens[1], others[1]),
        selection.steps,
        axes,
        channels,
    )


def _by_token(numbers: Array, view: View) -> Array:
    """Return the `numbers` of the base of `view` as [batch, length, channels]."""
    plain = View.of(None, view.base_shape).axes
    sides = [side for side in (0, 1) if view.varies_along(side)]
    is_plain = isinstance(view.base, ir.Value) and view.with_axes(view.axes[2:]).is_plain
    if not (is_plain and all(view.axes[side] in plain for side in sides)):
        raise UnprovenError("its table has no axes of its own for the tokens")
    numbers = np.moveaxis(numbers, [plain.index(view.axes[s]) for s in sides], range(len(sides)))
    rows = sample_shape(view.narrowed().shape[:2])
    return numbers.reshape(*rows, -1)


def _following(side: int, indices: Sequence[Array], shape: Shape, table: Shape) -> int | None:
    """Return the axis of the source whose index is the table's along its axis `side`."""
    for at, index in enumerate(indices):
        is_as_long = shape[at] == table[side] and index.shape[side] > 1
        if is_as_long and (index == np.indices(index.shape, sparse=True)[side]).all():
            return at
    return None


class EqualAxes:
    """Tables whose three axes have the same positions, and which so are plain ones."""

    def __init__(self, picked: Sequence[Picked], tables: Sequence[Table], facts: Facts) -> None:
        self._picked, self._tables, self._facts = picked, tables, facts
        self._slices = [one_slice(each.source, each.order[0], facts) for each in picked]

    def tables(self, builder: Builder) -> list[Table]:
        tables = []
        for picked, old, emit in zip(self._picked, self._tables, self._slices, strict=True):
            shape = list(self._facts.shape(picked.source))
            shape[picked.order[0]] = 1
            new = picked.table(builder, View.of(emit(builder), tuple(shape)), old.dtype)
            by_token = new.view.with_axes(new.view.axes[1:])
            view = by_token.expand((*old.view.shape[:2], len(new.channels)))
            tables.append(new._replace(view=view))
        return tables


class ThreeAxes:
    """Tables whose channels lie as MRotaryEmbedding can pick them."""

    def __init__(self, picked: Sequence[Picked], tables: Sequence[Table], facts: Facts) -> None:
        self._picked, self._tables, self._facts = picked, tables, facts
        cos, sin = picked
        self._sections = tuple(cos.axes.count(axis) for axis in range(_AXES))
        layouts = [at for at, axes in _layouts(self._sections).items() if axes == cos.axes]
        if cos.axes != sin.axes or not layouts or 0 in self._sections:
            raise UnprovenError("its three axes neither follow one another nor alternate")
        self._layout = layouts[0]
        has_rows = any(each.order[1] is not None for each in picked)
        batch, length, _ = tables[0].view.shape
        self._places = (batch if has_rows else 1, length)

    def rotated(
        self,
        builder: Builder,
        rows: ir.Value,
        tokens: Shape,
        dtype: ir.DataType,
        **settings: object,
    ) -> ir.Value:
        """Return `rows`, of [*tokens, heads * size], after the operator."""
        shape, half = (_AXES, *self._places), sum(self._sections)
        count, tables = sizes.product(shape), []
        for picked, old in zip(self._picked, self._tables, strict=True):
            view = picked.table(builder, self._facts.view(picked.source), old.dtype).view
            by_row = view.expand((*shape, half)).reshape((count, half))
            tables.append(builder.converted(by_row, old.dtype, dtype))
        numbers = View.of(builder.range(count), (count,)).reshape(shape)
        return builder.call(
            operators.THREE_AXIS_ROTARY,
            *(rows, builder.view(numbers.expand((_AXES, *tokens))), *tables),
            mrope_section=self._sections,
            mrope_layout=self._layout,
            **settings,
        )

    def tables(self, builder: Builder) -> list[Table]:
        """Return plain tables, for an attention operator that rotates at no cost.

        One node serves all layers: a pair (1, 0), turned by an angle, is its cosine and sine.
        """
        half, dtype = sum(self._sections), self._tables[0].dtype
        pairs = builder.constant([1] * half + [0] * half, dtype)
        pairs = builder.op("Expand", pairs, builder.shape((*self._places, 2 * half)))
        turned = self.rotated(builder, pairs, self._places, dtype, num_heads=1)
        shape = (*self._tables[0].view.shape[:2], half)
        return [
            Table(View.of(each, (*self._places, half)).expand(shape), dtype, tuple(range(half)))
            for each in builder.split(turned, 2, (half, half))
        ]


def _layouts(sections: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """Return, for each layout of the operator, the axis that each pair follows."""
    pairs = range(sum(sections))
    return {
        _RUNS: tuple(axis for axis, count in enumerate(sections) for _ in range(count)),
        _ALTERNATING: tuple(at % _AXES if at < _AXES * sections[at % _AXES] else 0 for at in pairs),
    }
