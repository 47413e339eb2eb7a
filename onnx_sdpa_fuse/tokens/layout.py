"""Where the tokens lie in a tensor, and which nodes treat each token on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import AxisMap, axis_map, broadcasts
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label, operand
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Copy, Factor, Part, View, merged


class TokenStrides(NamedTuple):
    """The distances, in elements, from one row of the batch to the next, and between tokens."""

    batch: Size  # 0 if the batch is 1.
    token: Size


@dataclass(frozen=True)
class TokenLayout:
    view: View  # Of a value, broadcast to all the tokens.
    strides: TokenStrides


@dataclass(frozen=True)
class Tokens:
    batch: Size
    length: Size

    @property
    def count(self) -> Size:
        return self.batch * self.length

    def axes(self, strides: TokenStrides, shape: Shape) -> list[tuple[int, Size]]:
        """For the batch and the token: the axis it is part of, and its stride along that axis."""
        pairs = zip(strides, (self.batch, self.length), strict=True)
        return [_located(stride, size, shape) for stride, size in pairs if size != 1]

    def strides_at(self, axes: Sequence[tuple[int, Size]], shape: Shape) -> TokenStrides:
        strides = [inner * sizes.product(shape[axis + 1 :]) for axis, inner in axes]
        return _strides(strides)

    def in_base(self, view: View, batch_axis: int, token_axis: int) -> TokenStrides:
        """Return the strides in the base of `view`, given its axes for the batch and the tokens."""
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
        return _strides(strides)

    def in_view(self, view: View, strides: TokenStrides) -> TokenStrides:
        """Where the tokens of a base, which lie at `strides`, are once `view` is written out."""
        shape = tuple(factor.size for factor in view.factors)
        found = []
        for stride, size in zip(strides, (self.batch, self.length), strict=True):
            for axis, factor in enumerate(view.factors if size != 1 else ()):
                inner = sizes.divide_exactly(stride, factor.stride)
                if (
                    inner is not None
                    and sizes.divide_exactly(factor.size, inner * size) is not None
                ):
                    found.append((axis, inner))
        if len(found) != 1 + (self.batch != 1):
            raise UnprovenError("its tokens are split across axes")
        return self.strides_at(found, shape)

    def first(self, layout: TokenLayout) -> View:
        """Return the rearrangement that turns `layout.view` into [batch, length, the rest]."""
        whole = sizes.product(layout.view.shape)
        own = [Factor(self.batch, layout.strides.batch), Factor(self.length, layout.strides.token)]
        inner, *outer = (each for each in own[::-1] if each.size != 1)
        if outer and sizes.divide_exactly(outer[0].stride, inner.stride * inner.size) is None:
            inner, outer = outer[0], [inner]
        rest, stride = [Factor(inner.stride, 1)], inner.stride * inner.size
        for factor in (*outer, Factor(1, whole)):
            rest.insert(0, Factor(sizes.derive("quotient", factor.stride, stride), stride))
            stride = factor.stride * factor.size
        axes = (tuple(each for each in axis if each.size != 1) for axis in (own[:1], own[1:], rest))
        return View(None, layout.view.shape, tuple(axes))

    def unpadded(self, layout: TokenLayout, count: Size) -> TokenLayout:
        """Return `layout` as it is once it holds a single row of `count` tokens."""
        shape, (batch, token) = list(layout.view.shape), layout.strides
        *batch_spots, (axis, _) = self.axes(layout.strides, layout.view.shape)
        for each, _ in batch_spots:
            shape[each] = sizes.derive("quotient", shape[each], self.batch)
        shape[axis] = sizes.derive("quotient", shape[axis], self.length) * count
        is_outer = batch_spots and sizes.divide_exactly(token, batch * self.batch) is not None
        stride = sizes.derive("quotient", token, self.batch) if is_outer else token
        return TokenLayout(View.of(layout.view.base, tuple(shape)), TokenStrides(0, stride))

    def after(
        self, node: ir.Node, index: int, strides: TokenStrides, result: ir.Value, facts: Facts
    ) -> TokenStrides:
        """The strides in `result` of the tokens of one input. Raises if `node` mixes tokens."""
        before, shape = facts.shape(operand(node, index)), facts.shape(result)
        if kind(node) in operators.RESHAPES and index == 0:
            self.axes(strides, shape)
            return strides
        kept = _token_axis_map(node, index, facts)
        spots = self.axes(strides, before)
        if any(axis not in kept or before[axis] != shape[kept[axis]] for axis, _ in spots):
            raise UnprovenError(f"{label(node)} mixes tokens, or may")
        return self.strides_at([(kept[axis], inner) for axis, inner in spots], shape)

    def before(
        self, node: ir.Node, index: int, strides: TokenStrides, facts: Facts
    ) -> TokenLayout | None:
        """Return the layout of an input, given that of the result; None if all tokens share it."""
        value, result = operand(node, index), facts.shape(node.outputs[0])
        if kind(node) in operators.RESHAPES:
            return None if index else TokenLayout(facts.view(value), strides)
        spots, shape = self.axes(strides, result), facts.shape(value)
        sources = {after: axis for axis, after in _token_axis_map(node, index, facts).items()}
        own_sizes = [shape[sources[axis]] for axis, _ in spots if axis in sources]
        if not own_sizes or (set(own_sizes) == {1} and broadcasts(node)):
            return None
        if all(axis in sources and shape[sources[axis]] == result[axis] for axis, _ in spots):
            own = self.strides_at([(sources[axis], inner) for axis, inner in spots], shape)
            return TokenLayout(facts.view(value), own)
        if not broadcasts(node):
            raise UnprovenError(f"{label(node)} treats some tokens unlike the others")
        if kind(node) not in operators.BROADCASTING:
            raise UnprovenError(f"{label(node)} shares an input across the batch")
        wide = list(View.of(None, shape).with_rank(len(result)).shape)
        for axis, _ in spots:
            wide[axis] = result[axis]
        return TokenLayout(
            facts.view(value).expand(tuple(wide)), self.strides_at(spots, tuple(wide))
        )


def _strides(found: Sequence[Size]) -> TokenStrides:
    """`found` lacks the stride of a batch of 1."""
    return TokenStrides(found[0] if len(found) == 2 else 0, found[-1])


def _located(stride: Size, size: Size, shape: Shape) -> tuple[int, Size]:
    for axis, extent in enumerate(shape):
        inner = sizes.divide_exactly(stride, sizes.product(shape[axis + 1 :]))
        if inner is not None and sizes.divide_exactly(extent, inner * size) is not None:
            return axis, inner
    raise UnprovenError("its tokens are split across axes")


def _token_axis_map(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    try:
        return axis_map(node, index, facts)
    except UnprovenError as error:
        raise UnprovenError(f"{label(node)} mixes tokens, or may") from error
