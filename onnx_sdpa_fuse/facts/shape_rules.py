"""Output shapes of the operators that carry sizes through a model, one rule each.

A rule raises `UnprovenError` when it cannot tell, and leaves None for an axis it cannot size.
Operators without a rule go to onnx's own inference.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts import namesakes
from onnx_sdpa_fuse.facts.contraction import contraction
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    axis_in,
    kind,
    label,
    operand,
    operands,
    optional_input,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size, Symbol

Partial: TypeAlias = Sequence[Size | None]
Rule: TypeAlias = Callable[[ir.Node, Facts], Sequence[Partial]]

# Exporters write "to the end" as a huge bound, from 1e9 up to the largest int64.
ENDLESS = 10**9


class Range(NamedTuple):
    start: Size | None
    length: Size | None
    step: int


def _check_counts(node: ir.Node, *lists: Sequence[object]) -> None:
    if len(set(map(len, lists))) > 1:
        raise UnprovenError(f"the inputs of {label(node)} do not fit each other")


def same_shape(node: ir.Node, facts: Facts) -> list[Partial]:
    return [facts.shape(operand(node))]


def _broadcast(facts: Facts, shapes: list[Shape]) -> Shape:
    if len(distinct := set(shapes) - {()}) == 1:
        return distinct.pop()
    for one, other in itertools.combinations(shapes, 2):
        for pair in zip(reversed(one), reversed(other), strict=False):
            namesakes.assume_equal(*pair, facts.equalities)
    shapes = [tuple(map(facts.equalities.resolve, shape)) for shape in shapes]
    result = sizes.broadcast_shapes(*shapes)
    for shape in shapes:
        for size, wide in zip(reversed(shape), reversed(result), strict=False):
            facts.equalities.note_broadcast(size, wide)
    return result


def _elementwise(node: ir.Node, facts: Facts) -> list[Partial]:
    return [_broadcast(facts, [facts.shape(value) for value in operands(node)])]


def _expand(node: ir.Node, facts: Facts) -> list[Partial]:
    return [_broadcast(facts, [facts.shape(operand(node)), tuple(facts.sizes(operand(node, 1)))])]


def _contract(node: ir.Node, facts: Facts) -> list[Partial]:
    product = contraction(node, facts)
    known: dict[str, Size] = {}
    for value, labels in zip(product.operands, product.labels, strict=True):
        for axis, size in zip(labels, facts.shape(value), strict=True):
            if known.setdefault(axis, size) == size:
                continue
            # Einsum alone broadcasts the axes that it sums over.
            if axis not in product.result and node.op_type != "Einsum":
                # Equal sums and broadcasts leave their parts open.
                if len(sizes.symbols(known[axis] - size)) > 2:
                    namesakes.assume_equal(known[axis], size, facts.equalities)
                facts.equalities.equate(known[axis], size)
            (known[axis],) = _broadcast(facts, [(known[axis],), (size,)])
    return [[known[axis] for axis in product.result]]


def _reshape(node: ir.Node, facts: Facts) -> list[Partial]:
    source = facts.shape(operand(node)) if facts.has_shape(operand(node)) else None
    if attribute(node, "allowzero", 0) and -1 in (wanted := facts.sizes(operand(node, 1))):
        for size in wanted:  # Beside a -1, this mode takes neither a 0 nor a second -1.
            facts.equalities.note_positive(size)
    shape: list[Size | None] = []
    for axis, size in enumerate(facts.sizes(operand(node, 1))):
        if size == 0 and not attribute(node, "allowzero", 0):
            shape.append(source[axis] if source and axis < len(source) else None)
        else:
            shape.append(size if sizes.at_most(0, size) else None)
    known = [size for size in shape if size is not None]
    if source is not None and len(known) == len(shape):
        facts.equalities.equate(sizes.product(source), sizes.product(known))
    elif source is not None and len(known) == len(shape) - 1:
        for step in (1, -1):  # As in `mask.view(batch, -1)`, and `ids.view(-1, length)`.
            for old, new in zip(source[::step], shape[::step], strict=False):
                if new is None or not namesakes.assume_equal(old, new, facts.equalities):
                    break
        totals = (facts.equalities.resolve(sizes.product(each)) for each in (source, known))
        rest = sizes.derive("quotient", *totals)
        shape[shape.index(None)] = rest
    return [shape]


def _flatten(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axis = facts.shape(operand(node)), attribute(node, "axis", 1)
    return [[sizes.product(shape[:axis]), sizes.product(shape[axis:])]]


def _transpose(node: ir.Node, facts: Facts) -> list[Partial]:
    shape = facts.shape(operand(node))
    return [[shape[axis] for axis in permutation(node, len(shape))]]


def _squeeze(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axes = facts.shape(operand(node)), facts.axes(node)
    if not axes:
        if not all(size == 1 or sizes.at_most(2, size) for size in shape):
            raise UnprovenError(f"only the run decides which axes {label(node)} drops")
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = {axis_in(len(shape), axis, node) for axis in axes}
    for axis in dropped:
        facts.equalities.equate(shape[axis], 1)
    return [[size for axis, size in enumerate(shape) if axis not in dropped]]


def _unsqueeze(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axes = list(facts.shape(operand(node))), facts.axes(node) or []
    for axis in sorted([axis_in(len(shape) + len(axes), axis, node) for axis in axes]):
        shape.insert(axis, 1)
    return [shape]


def _concat(node: ir.Node, facts: Facts) -> list[Partial]:
    shapes = [facts.shape(value) for value in operands(node)]
    axis = facts.axis(node)
    _check_counts(node, *shapes)
    # onnxruntime does not check the other axes of an empty part.
    full = [shape for shape in shapes if sizes.at_most(1, shape[axis])] or shapes
    result = list(full[0])
    for index in set(range(len(result))) - {axis}:
        for shape in full[1:]:
            facts.equalities.equate(result[index], shape[index])
        for value, shape in zip(operands(node), shapes, strict=True):
            if shape not in full:
                _fit_empty_part(value, shape[index], result[index], facts)
    result[axis] = sum(shape[axis] for shape in shapes)
    return [result]


def _fit_empty_part(part: ir.Value, own: Size, wanted: Size, facts: Facts) -> None:
    """A past that only its Concat reads needs no check: a fused node rejects one that misfits."""
    atom = sizes.as_atom(own)
    is_unseen = len(part.uses()) == 1 and isinstance(atom, Symbol) and atom.source is part
    if is_unseen and repr(own) == repr(wanted) != "?":
        facts.equalities.replace(own, wanted)
    namesakes.assume_equal(own, wanted, facts.equalities)


def split_lengths(node: ir.Node, facts: Facts) -> list[Size]:
    if (given := optional_input(node, 1)) is not None:
        return facts.sizes(given)
    if "split" in node.attributes:
        return list(attribute(node, "split"))
    total, count = facts.shape(operand(node))[facts.axis(node)], len(node.outputs)
    share = sizes.divide_exactly(total, count) or sizes.derive("floor", total + count - 1, count)
    return [share] * (count - 1) + [total - share * (count - 1)]


def _split(node: ir.Node, facts: Facts) -> list[Partial]:
    shape = facts.shape(operand(node))
    axis = facts.axis(node)
    return [[*shape[:axis], length, *shape[axis + 1 :]] for length in split_lengths(node, facts)]


def _clamp_bound(bound: Size, size: Size) -> Size | None:
    if isinstance(bound, int) and abs(bound) >= ENDLESS:
        return size if bound > 0 else 0
    if sizes.at_most(0, bound):
        return sizes.derive("min", bound, size)
    return sizes.derive("max", size + bound, 0) if sizes.at_most(bound, -1) else None


def _backward_range(start: Size, stop: Size, step: int, size: Size) -> Range:
    """Unlike Python, ONNX takes a start before the first element for the first element."""
    if not (isinstance(start, int) and isinstance(stop, int) and isinstance(size, int)):
        is_flip = (start, step) == (-1, -1) and sizes.at_most(stop, -ENDLESS)
        return Range(None, size if is_flip else None, step)
    if stop >= ENDLESS or size == 0:  # onnxruntime reads the largest integer as "to the start".
        return Range(None, None, step)
    picked = range(size)[max(start, -size) : stop : step]
    return Range(picked.start, len(picked), step)


def _range_of(start: Size, stop: Size, step: int, size: Size) -> Range:
    if step < 0:
        return _backward_range(start, stop, step, size)
    first, last = _clamp_bound(start, size), _clamp_bound(stop, size)
    if first is None or last is None:
        return Range(first, None, step)
    span = sizes.derive("max", last - first, 0)
    return Range(first, sizes.derive("floor", span + step - 1, step), step)


def slice_ranges(node: ir.Node, facts: Facts) -> dict[int, Range]:
    """What a Slice keeps of each axis that it names."""
    shape = facts.shape(operand(node))
    starts, stops = facts.sizes(operand(node, 1)), facts.sizes(operand(node, 2))
    axes = [
        axis_in(len(shape), each, node) for each in facts.axes(node, index=3) or range(len(starts))
    ]
    steps = facts.axes(node, "steps", 4) or [1] * len(starts)
    _check_counts(node, axes, starts, stops, steps)
    return {
        axis: _range_of(start, stop, step, shape[axis])
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }


def cut_start(part: ir.Value, facts: Facts) -> tuple[int, Size] | None:
    """Return the axis that a Split or Slice cuts, and where `part` starts; None if it skips any."""
    node = part.producer()
    assert node is not None
    if kind(node) == "Split":
        return facts.axis(node), sum(split_lengths(node, facts)[: node.outputs.index(part)])
    ranges = slice_ranges(node, facts)
    if len(ranges) != 1:
        return None
    ((axis, (start, _, step)),) = ranges.items()
    return (axis, start) if step == 1 and start is not None else None


def _slice(node: ir.Node, facts: Facts) -> list[Partial]:
    ranges, shape = slice_ranges(node, facts), facts.shape(operand(node))
    return [[ranges[axis].length if axis in ranges else size for axis, size in enumerate(shape)]]


def _gather(node: ir.Node, facts: Facts) -> list[Partial]:
    shape = facts.shape(operand(node))
    axis = facts.axis(node)
    namesakes.read_check(node, facts)
    return [shape[:axis] + facts.shape(operand(node, 1)) + shape[axis + 1 :]]


def _range(node: ir.Node, facts: Facts) -> list[Partial]:
    start, stop, step = map(facts.size, operands(node))
    if not isinstance(step, int) or step < 1:
        raise UnprovenError(f"{label(node)} does not count up by a constant")
    return [[sizes.derive("floor", sizes.derive("max", stop - start, 0) + step - 1, step)]]


def _tile(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, counts = facts.shape(operand(node)), facts.sizes(operand(node, 1))
    _check_counts(node, shape, counts)
    return [[size * count for size, count in zip(shape, counts, strict=True)]]


def _pad(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, pads = list(facts.shape(operand(node))), facts.sizes(operand(node, 1))
    axes = facts.axes(node, index=3) or range(len(shape))
    _check_counts(node, pads, [*axes, *axes])
    for index, axis in enumerate(axes):
        shape[axis_in(len(shape), axis, node)] += pads[index] + pads[index + len(axes)]
    return [shape]


def _reduce(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axes = facts.shape(operand(node)), facts.axes(node)
    if not axes and attribute(node, "noop_with_empty_axes", 0):
        return [shape]
    reduced = {axis_in(len(shape), axis, node) for axis in axes or range(len(shape))}
    if attribute(node, "keepdims", 1):
        return [[1 if axis in reduced else size for axis, size in enumerate(shape)]]
    return [[size for axis, size in enumerate(shape) if axis not in reduced]]


def _convolve(node: ir.Node, facts: Facts) -> list[Partial]:
    return [convolved(node, facts.shape(operand(node)), facts.shape(operand(node, 1)), facts)]


def convolved(node: ir.Node, image: Shape, weights: Shape, facts: Facts) -> Partial:
    """Return the shape that a convolution gives. All three have their channels first."""
    axis_in(len(image), 2, node)
    _check_counts(node, image, weights)
    batch, given, *space = image
    channels, per_group, *kernel = weights
    facts.equalities.equate(given, per_group * attribute(node, "group", 1))
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise UnprovenError(f"{label(node)} chooses its own padding")
    rank = len(space)
    pads = attribute(node, "pads", [0] * 2 * rank)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    _check_counts(node, pads, [*strides, *strides], [*dilations, *dilations], [*space, *space])
    for axis in range(rank):
        padded = space[axis] + pads[axis] + pads[axis + rank]
        span = padded - dilations[axis] * (kernel[axis] - 1) - 1 + strides[axis]
        space[axis] = sizes.derive("floor", span, strides[axis])
    # Where the formula alone does not show a size to be positive, a new symbol serves better.
    return [batch, channels, *(size if sizes.at_most(1, size) else None for size in space)]


def _resize(node: ir.Node, facts: Facts) -> list[Partial]:
    is_plain = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    mode = attribute(node, "coordinate_transformation_mode")
    if not is_plain or attribute(node, "axes") is not None or mode == "tf_crop_and_resize":
        raise UnprovenError(f"{label(node)} crops, or names its axes")
    if (wanted := optional_input(node, 3)) is not None:
        if len(facts.sizes(wanted)) != facts.rank(operand(node)):
            raise UnprovenError(f"{label(node)} lacks a size for each axis")
        return [facts.sizes(wanted)]
    shape, scales = facts.shape(operand(node)), facts.data(operand(node, 2))
    if scales.shape != (len(shape),) or not (scales < 2**31).all():
        raise UnprovenError(f"{label(node)} lacks a scale for each axis")

    def scaled(size: Size, scale: float) -> Size | None:
        if isinstance(size, int):
            return int(np.float32(size) * np.float32(scale))
        return size * int(scale) if scale >= 1 and scale.is_integer() else None

    return [list(map(scaled, shape, scales.tolist()))]


def is_true_throughout(mask: ir.Value, facts: Facts) -> bool:
    """Whether `mask` is `arange(n) < counts`, where no count is below n."""
    less = produced_by(mask, "Less")
    counting = less and produced_by(operand(less), "Range")
    if not (less and counting):
        return False
    _, limit, step = map(facts.size, operands(counting))
    counts = facts.sizes(operand(less, 1))
    return step == 1 and all(sizes.at_most(limit, count) for count in counts)


def _non_zero(node: ir.Node, facts: Facts) -> list[Partial]:
    if not is_true_throughout(operand(node), facts):
        raise UnprovenError(f"only the run decides how many places {label(node)} finds")
    shape = facts.shape(operand(node))
    return [[len(shape), sizes.product(shape)]]


def _scatter(node: ir.Node, facts: Facts) -> list[Partial]:
    if all(map(facts.has_shape, operands(node))):
        data, indices, updates = map(facts.shape, operands(node))
        if indices and isinstance(indices[-1], int):
            for pair in zip(indices[:-1] + data[indices[-1] :], updates, strict=False):
                facts.equalities.equate(*pair)
    return same_shape(node, facts)


def shape_slice(node: ir.Node, facts: Facts) -> Shape:
    """What a Shape node returns."""
    return facts.shape(operand(node))[attribute(node, "start", 0) : attribute(node, "end")]


_SAME_SHAPE = (operators.POINTWISE | operators.NORMS | operators.SOFTMAXES) | {
    *("Trilu", "CumSum", "Dropout", "TensorScatter", "GroupNormalization")
}

RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_SHAPE, same_shape),
    **dict.fromkeys(operators.BROADCASTING, _elementwise),
    **dict.fromkeys(operators.CONTRACTIONS, _contract),
    **dict.fromkeys(operators.REDUCTIONS, _reduce),
    "Concat": _concat,
    "ConstantOfShape": lambda node, facts: [facts.sizes(operand(node))],
    "Conv": _convolve,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": _scatter,
    "Shape": lambda node, facts: [[len(shape_slice(node, facts))]],
    "Size": lambda node, facts: [[]],
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
