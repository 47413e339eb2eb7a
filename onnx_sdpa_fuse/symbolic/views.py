"""The one mechanism for layouts: a tensor seen through reshapes, transposes and broadcasts.

Each axis of a view is a run of factors, and each factor steps through the flat base with a
stride, 0 where it is broadcast. Any chain of layout operators folds into one view, which costs
at most one Transpose and one Expand to build, and nothing when the chain cancels out.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size


class Factor(NamedTuple):
    size: Size
    stride: Size


Axis: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True)
class Copy:
    """A view written out and broadcast to `shape`, where factors cannot express the next step."""

    view: View
    shape: Shape


@dataclass(frozen=True)
class Part:
    """The range `start:stop` of the last axis of a view: one share of a packed projection."""

    view: View
    start: int
    stop: int


# None stands for a tensor that the original graph does not hold in this form: the scores while
# matching, and the fused node's result afterwards.
Base: TypeAlias = ir.Value | Copy | Part | None


@dataclass(frozen=True)
class View:
    base: Base
    base_shape: Shape
    axes: tuple[Axis, ...]

    @staticmethod
    def of(base: Base, shape: Shape) -> View:
        return View(base, shape, _plain_axes(shape))

    @staticmethod
    def by_head(base: Base, shape: Shape) -> View:
        """A base of [batch, length, heads * size], seen in `shape` [batch, heads, length, size]."""
        batch, heads, length, size = shape
        axes = View.of(None, (batch, length, heads, size)).transpose((0, 2, 1, 3)).axes
        return View(base, (batch, length, heads * size), axes)

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(sizes.product(factor.size for factor in axis) for axis in self.axes)

    @functools.cached_property
    def factors(self) -> Axis:
        return merged(factor for axis in self.axes for factor in axis)

    @property
    def is_plain(self) -> bool:
        """Whether a Reshape alone turns the base into this view."""
        return [factor.stride for factor in self.factors] in ([], [1])

    def varies_along(self, axis: int) -> bool:
        return any(factor.stride != 0 for factor in self.axes[axis])

    def with_axes(self, axes: Iterable[Axis]) -> View:
        return View(self.base, self.base_shape, tuple(axes))

    def with_rank(self, rank: int) -> View:
        """Put axes of size 1 in front, as broadcasting does."""
        return self.with_axes([*(() for _ in range(rank - len(self.axes))), *self.axes])

    def transpose(self, order: Sequence[int]) -> View:
        return self.with_axes(self.axes[axis] for axis in order)

    def narrowed(self, axes: Iterable[int] | None = None) -> View:
        """This view with size 1 on those of `axes` (default: all) that only repeat it."""
        chosen = range(len(self.axes)) if axes is None else set(axes)
        return self.with_axes(
            () if index in chosen and not self.varies_along(index) else axis
            for index, axis in enumerate(self.axes)
        )

    def reshape(self, shape: Shape) -> View:
        """Regroup to `shape`, which the caller knows to hold as many elements."""
        axes = _regroup(self.factors, shape)
        if axes is not None:
            return self.with_axes(axes)
        if self.is_plain:
            return View(self.base, self.base_shape, View.of(None, shape).axes)
        return View(Copy(self, self.shape), self.shape, View.of(None, shape).axes)

    def expand(self, shape: Shape) -> View:
        """Broadcast to `shape`, which the caller knows to be the result."""
        if len(shape) < len(self.axes):
            raise UnprovenError("an operand has more axes than its result")
        view = self.with_rank(len(shape))
        pairs = list(zip(view.shape, shape, strict=True))
        if any(old not in (1, new) for old, new in pairs):
            # Such an axis is either 1 or full, and only the run decides.
            wide = tuple(1 if old == 1 else new for old, new in pairs)
            view = View.of(Copy(view, wide), wide)
        return view.with_axes(
            (Factor(new, 0),) if old == 1 and new != 1 else axis
            for axis, (old, new) in zip(view.axes, pairs, strict=True)
        )

    def cut(self, axis: int, start: int, stop: int) -> View | None:
        """Keep `start:stop` of one axis, if that is a constant range of the base's rows."""
        factors = merged(self.axes[axis])
        if len(factors) != 1 or not isinstance(self.base, ir.Value):
            return None
        size, stride = factors[0]
        if not (isinstance(size, int) and isinstance(stride, int) and stride):
            return None
        kept, row = (stop - start) * stride, size * stride
        rows = _rows(self.base_shape, row)
        if rows is None:
            return None

        def shrunk(factor: Factor) -> Factor:
            steps = sizes.divide_exactly(factor.stride, row)
            return factor if steps is None else Factor(factor.size, steps * kept)

        axes = [tuple(map(shrunk, each)) for each in self.axes]
        axes[axis] = () if stop - start == 1 else (Factor(stop - start, stride),)
        whole = View.of(self.base, self.base_shape).reshape((*rows, row))
        return View(Part(whole, start * stride, stop * stride), (*rows, kept), tuple(axes))

    def stored_order(self) -> tuple[Axis, list[int]]:
        """The factors that are not broadcast, and their positions in the order of the base."""
        factors = merged(factor for factor in self.factors if factor.stride != 0)
        by_stride = {factor.stride: index for index, factor in enumerate(factors)}
        order: list[int] = []
        stride: Size = 1
        while len(order) < len(factors):
            if stride not in by_stride:
                raise UnprovenError("a layout leaves out part of its tensor")
            order.insert(0, by_stride[stride])
            stride = stride * factors[order[0]].size
        return factors, order

    def apply(self, other: View, trailing: int = 0) -> View:
        """Rearrange `other` as this view rearranges its base, keeping its `trailing` axes."""
        factors, order = self.stored_order()
        tail = other.shape[len(other.axes) - trailing :]
        split = other.reshape((*(factors[index].size for index in order), *tail))
        inverse = [order.index(index) for index in range(len(order))]
        moved = split.transpose([*inverse, *range(len(order), len(split.axes))])
        return moved.reshape(self.shape + tail)

    def undo(self, other: View, shape: Shape, trailing: int = 0) -> View:
        """The inverse of `apply`: bring `other` into the order of this view's base, as `shape`."""
        factors, order = self.stored_order()
        tail = other.shape[len(other.axes) - trailing :]
        split = other.reshape((*(factor.size for factor in factors), *tail))
        moved = split.transpose([*order, *range(len(order), len(split.axes))])
        return moved.reshape(shape + tail)


@sizes.remembered
def _plain_axes(shape: Shape) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    stride: Size = 1
    for size in reversed(shape):
        axes.insert(0, () if size == 1 else (Factor(size, stride),))
        stride = stride * size
    return tuple(axes)


def merged(factors: Iterable[Factor]) -> Axis:
    """Join neighbours that step through the base as one."""
    result: list[Factor] = []
    for factor in factors:
        if result and result[-1].stride == factor.size * factor.stride:
            factor = Factor(result.pop().size * factor.size, factor.stride)
        result.append(factor)
    return tuple(result)


@sizes.remembered
def _regroup(factors: Axis, shape: Shape) -> tuple[Axis, ...] | None:
    """Deal `factors` out to the axes of `shape`, splitting one where a boundary divides it."""
    pending = list(factors)
    axes: list[Axis] = []
    for wanted in reversed(shape):
        axis: Axis = ()
        while wanted != 1:
            if not pending:
                return None
            factor = pending.pop()
            if (left := sizes.divide_exactly(wanted, factor.size)) is not None:
                axis, wanted = (factor, *axis), left
            elif (outer := sizes.divide_exactly(factor.size, wanted)) is not None:
                pending.append(Factor(outer, factor.stride * wanted))
                axis, wanted = (Factor(wanted, factor.stride), *axis), 1
            else:
                return None
        axes.insert(0, axis)
    return None if pending else tuple(axes)


def _rows(shape: Shape, row: int) -> Shape | None:
    """The leading axes that remain when the last `row` elements of `shape` become one axis."""
    for axis in reversed(range(len(shape))):
        left = sizes.divide_exactly(sizes.product(shape[axis:]), row)
        if left is not None:
            return shape[:axis] if left == 1 else (*shape[:axis], left)
    return None


def base_value(view: View) -> ir.Value:
    """The value whose elements `view` shows."""
    while isinstance(view.base, Copy | Part):
        view = view.base.view
    assert view.base is not None
    return view.base
