"""Where the tokens lie in a tensor, and which nodes treat each token on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import is_inference_dropout
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import MICROSOFT, kind, label, operand, operands, permutation
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Copy, Factor, Part, View, merged

# These compute each row of their first input from that row and from weights.
_LAYERS = frozenset(
    {"MatMul", "MatMulInteger", f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.FusedMatMul", "Gemm"}
)
_ELEMENTWISE = traits.BROADCASTING | traits.POINTWISE | {"Expand", "IsInf", "HardSigmoid"}


class Place(NamedTuple):
    """The distances, in elements, from one row of the batch to the next, and between tokens."""

    batch: Size  # 0 if the batch is 1.
    token: Size


@dataclass(frozen=True)
class Placed:
    view: View  # Of a value, broadcast to all the tokens.
    place: Place


@dataclass(frozen=True)
class Tokens:
    batch: Size
    length: Size

    @property
    def count(self) -> Size:
        return self.batch * self.length

    def axes(self, place: Place, shape: Shape) -> list[tuple[int, Size]]:
        """For the batch and the token: the axis it is part of, and its stride along that axis."""
        pairs = zip(place, (self.batch, self.length), strict=True)
        return [_located(stride, size, shape) for stride, size in pairs if size != 1]

    def placed(self, axes: Sequence[tuple[int, Size]], shape: Shape) -> Place:
        strides = [inner * sizes.product(shape[axis + 1 :]) for axis, inner in axes]
        return Place(*[0] * (2 - len(strides)), *strides)

    def in_base(self, view: View, batch_axis: int, token_axis: int) -> Place:
        """The place in the value behind `view`, two of whose axes are the batch and the tokens."""
        batch, token = (merged(view.axes[axis]) for axis in (batch_axis, token_axis))
        is_whole = (view.shape[batch_axis], view.shape[token_axis]) == (self.batch, self.length)
        factors = (*batch, *token)
        if not is_whole or len(factors) != 1 + (self.batch != 1) or isinstance(view.base, Copy):
            raise UnprovenError("its tokens are not those of the other layers")
        strides = [factor.stride for factor in factors]
        if isinstance(part := view.base, Part):
            kept, run = part.stop - part.start, part.view.shape[-1]
            strides = [sizes.derive("quotient", each, kept) * run for each in strides]
        if 0 in strides:
            raise UnprovenError("it shares its tokens across the batch")
        return Place(*[0] * (2 - len(strides)), *strides)

    def in_view(self, view: View, place: Place) -> Place:
        """Where the tokens of a base, which lie at `place`, are once `view` is written out."""
        shape = tuple(factor.size for factor in view.factors)
        found = []
        for stride, size in zip(place, (self.batch, self.length), strict=True):
            for axis, factor in enumerate(view.factors if size != 1 else ()):
                inner = sizes.divide_exactly(stride, factor.stride)
                if (
                    inner is not None
                    and sizes.divide_exactly(factor.size, inner * size) is not None
                ):
                    found.append((axis, inner))
        if len(found) != 1 + (self.batch != 1):
            raise UnprovenError("its tokens are split across axes")
        return self.placed(found, shape)

    def first(self, placed: Placed) -> View:
        """As a rearrangement of `placed.view`: [batch, length, the rest]."""
        whole = sizes.product(placed.view.shape)
        own = [Factor(self.batch, placed.place.batch), Factor(self.length, placed.place.token)]
        inner, *outer = (each for each in own[::-1] if each.size != 1)
        if outer and sizes.divide_exactly(outer[0].stride, inner.stride * inner.size) is None:
            inner, outer = outer[0], [inner]
        rest, stride = [Factor(inner.stride, 1)], inner.stride * inner.size
        for factor in (*outer, Factor(1, whole)):
            rest.insert(0, Factor(sizes.derive("quotient", factor.stride, stride), stride))
            stride = factor.stride * factor.size
        axes = (tuple(each for each in axis if each.size != 1) for axis in (own[:1], own[1:], rest))
        return View(None, placed.view.shape, tuple(axes))

    def packed(self, placed: Placed, count: Size) -> Placed:
        """The layout of `placed` once it holds a single row of `count` tokens."""
        shape, (batch, token) = list(placed.view.shape), placed.place
        *batch_spots, (axis, _) = self.axes(placed.place, placed.view.shape)
        for each, _ in batch_spots:
            shape[each] = sizes.derive("quotient", shape[each], self.batch)
        shape[axis] = sizes.derive("quotient", shape[axis], self.length) * count
        is_outer = batch_spots and sizes.divide_exactly(token, batch * self.batch) is not None
        stride = sizes.derive("quotient", token, self.batch) if is_outer else token
        return Placed(View.of(placed.view.base, tuple(shape)), Place(0, stride))

    def after(
        self, node: ir.Node, index: int, place: Place, result: ir.Value, facts: Facts
    ) -> Place:
        """The place in `result` of the tokens of one input. Raises if `node` mixes tokens."""
        before, shape = facts.shape(operand(node, index)), facts.shape(result)
        if kind(node) in traits.RESHAPES and index == 0:
            self.axes(place, shape)
            return place
        kept = _kept_axes(node, index, facts)
        spots = self.axes(place, before)
        if any(axis not in kept or before[axis] != shape[kept[axis]] for axis, _ in spots):
            raise UnprovenError(f"{label(node)} mixes tokens, or may")
        return self.placed([(kept[axis], inner) for axis, inner in spots], shape)

    def before(self, node: ir.Node, index: int, place: Place, facts: Facts) -> Placed | None:
        """An input of a node whose first result has its tokens at `place`; None if all share it."""
        value, result = operand(node, index), facts.shape(node.outputs[0])
        if kind(node) in traits.RESHAPES:
            return None if index else Placed(facts.view(value), place)
        spots, shape = self.axes(place, result), facts.shape(value)
        sources = {after: axis for axis, after in _kept_axes(node, index, facts).items()}
        if all(axis not in sources or shape[sources[axis]] == 1 for axis, _ in spots):
            return None
        if all(axis in sources and shape[sources[axis]] == result[axis] for axis, _ in spots):
            own = self.placed([(sources[axis], inner) for axis, inner in spots], shape)
            return Placed(facts.view(value), own)
        if kind(node) not in traits.BROADCASTING:
            raise UnprovenError(f"{label(node)} shares an input across the batch")
        wide = [*[1] * (len(result) - len(shape)), *shape]
        for axis, _ in spots:
            wide[axis] = result[axis]
        return Placed(facts.view(value).expand(tuple(wide)), self.placed(spots, tuple(wide)))


def _located(stride: Size, size: Size, shape: Shape) -> tuple[int, Size]:
    for axis, extent in enumerate(shape):
        inner = sizes.divide_exactly(stride, sizes.product(shape[axis + 1 :]))
        if inner is not None and sizes.divide_exactly(extent, inner * size) is not None:
            return axis, inner
    raise UnprovenError("its tokens are split across axes")


def _kept_axes(node: ir.Node, index: int, facts: Facts) -> dict[int, int]:
    """For each axis of an input along which `node` keeps elements apart: that of the result."""
    name, rank = kind(node), facts.rank(operand(node, index))
    shift = facts.rank(node.outputs[0]) - rank
    every = {axis: axis + shift for axis in range(rank)}

    def without(*axes: int) -> dict[int, int]:
        return {axis: after for axis, after in every.items() if axis not in axes}

    if name in traits.BROADCASTING or (name in _ELEMENTWISE and index == 0):
        return every
    if name == "Concat" or (name == "Split" and index == 0):
        return without(facts.axis(node))
    if name in (*traits.SOFTMAXES, "TopK") and facts.opset >= 13:
        return {} if index else without(facts.axis(node, -1))
    if name in ("GatherElements", "ScatterElements"):
        return without(facts.axis(node))
    if name == "Tile":
        repeats = enumerate(facts.sizes(operand(node, 1)))
        return {} if index else without(*(axis for axis, count in repeats if count != 1))
    if name == "Gather":
        return _gathered_axes(node, index, facts)
    if name in _LAYERS and not any(map(node.attributes.get_int, ("transA", "transBatchA"))):
        is_weight = index and name not in ("MatMul", "Gemm")
        return {} if is_weight and rank < 3 else without(rank - 1, *[rank - 2] * (index == 1))
    if name in traits.SKIP_NORMS:
        return without(rank - 1) if index < 2 else {}
    if name in traits.ROTARY_TABLES and _rotates_by_position(node, facts):
        return {} if index in traits.ROTARY_TABLES[name] else {0: 0, 1: 1}
    if index and name in _ELEMENTWISE | traits.NORMS | traits.REDUCTIONS | {"Slice", "Split"}:
        return every if name in traits.NORMS else {}
    if name in traits.NORMS:
        return without(*range(facts.axis(node, -1), rank))
    if name == "Transpose":
        return {axis: after for after, axis in enumerate(permutation(node, rank))}
    if name == "Slice":
        return without(*slice_ranges(node, facts))
    if name in traits.REDUCTIONS and (axes := facts.axes(node)):
        left = [axis for axis in range(rank) if axis not in {each % rank for each in axes}]
        return {axis: at if shift else axis for at, axis in enumerate(left)}
    if is_inference_dropout(node, facts):
        return {} if index else every
    raise UnprovenError(f"{label(node)} mixes tokens, or may")


def _rotates_by_position(node: ir.Node, facts: Facts) -> bool:
    """Whether it takes [batch, length, channels], two tables, and a position for each token."""
    return [facts.rank(each) for each in operands(node)] == [3, 2, 2, 2]


def _gathered_axes(node: ir.Node, index: int, facts: Facts) -> dict[int, int]:
    axis, (data, picks) = facts.axis(node), map(facts.rank, operands(node))
    if index:
        return {each: axis + each for each in range(picks)}
    return {each: each + (picks - 1) * (each > axis) for each in range(data) if each != axis}
