"""Where an element of one tensor lies in another, for symbolic indices."""

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size, Symbol
from onnx_sdpa_fuse.symbolic.views import View


def any_index(size: Size, name: str = "?") -> Size:
    """An index of which only its range is known."""
    return 0 if size == 1 else sizes.of(Symbol(name, 0, size - 1))


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """The index into an operand of `shape` that broadcasting pairs with `index`."""
    if len(shape) > len(index):
        raise UnprovenError("an operand has more axes than its result")
    tail = index[len(index) - len(shape) :]
    return tuple(
        0 if size == 1 else sizes.derive("min", at, size - 1)
        for at, size in zip(tail, shape, strict=True)
    )


def unravel(offset: Size, shape: Shape) -> Shape:
    index: list[Size] = []
    for size in reversed(shape[1:]):
        outer, inner = sizes.divide_with_rest(offset, size)
        if not (sizes.at_most(0, inner) and sizes.at_most(inner, size - 1)):
            outer = sizes.derive("floor", offset, size)
            inner = offset - outer * size
        index.insert(0, inner)
        offset = outer
    return (offset, *index) if shape else ()


def base_index(view: View, index: Shape) -> Shape:
    offset: Size = 0
    for axis, at in zip(view.axes, index, strict=True):
        if any(factor.stride != 0 for factor in axis):
            steps = unravel(at, tuple(factor.size for factor in axis))
            offset += sum(step * factor.stride for step, factor in zip(steps, axis, strict=True))
    return unravel(offset, view.base_shape)


def mentions(index: Shape, position: Size) -> bool:
    """Whether `index` depends on the index symbol `position`."""
    return any(sizes.symbols(position) & sizes.symbols(at) for at in index)
