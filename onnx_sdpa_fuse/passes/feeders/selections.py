"""Which element of an earlier tensor each element of a table is, whatever nodes have moved it.

The elements are numbered, and numpy moves the numbers as the nodes would. An axis whose size only
the run knows has two entries here. That stands for any size, as no step may cut or regroup it.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges, split_lengths
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    inputs_with_role,
    kind,
    label,
    operand,
    operands,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import INT64, Array
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size

_ANY_SIZE = 2
_MOST_ELEMENTS = 2**22
_MOST_STEPS = 64


class Step(NamedTuple):
    """A node that treats all elements alike, and so may come before or after they move."""

    operator: str
    dtype: ir.DataType  # Of its result.
    factor: float | None = None

    def emit(self, builder: Builder, value: ir.Value) -> ir.Value:
        if self.operator in operators.CASTS:
            return builder.cast(value, self.dtype)
        factors = [] if self.factor is None else [builder.constant(self.factor, self.dtype)]
        return builder.op(self.operator, value, *factors)


class Selection(NamedTuple):
    """A tensor that holds the elements `numbers` of `source`, each after `steps`."""

    source: ir.Value
    steps: tuple[Step, ...]
    numbers: Array


def sample_shape(shape: Shape) -> tuple[int, ...]:
    """Return the shape of the numbers of a tensor of `shape`."""
    sample = tuple(size if isinstance(size, int) else _ANY_SIZE for size in shape)
    if not 0 < math.prod(sample) <= _MOST_ELEMENTS:
        raise UnprovenError("its table is too large to follow")
    return sample


def selection_of(value: ir.Value, facts: Facts, depth: int = 0) -> Selection:
    """Follow `value` back as far as its elements come from one tensor."""
    key, answers = (Selection, value), facts.equalities.answers
    if key not in answers:  # Every layer asks about the same tables.
        shape = sample_shape(facts.shape(value))
        numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        answers[key] = Selection(facts.original(value), (), numbers)
        if (node := value.producer()) is not None and depth < _MOST_STEPS:
            with contextlib.suppress(UnprovenError):
                answers[key] = _through(node, value, facts, depth + 1)
    found: Selection = answers[key]
    return found


def _through(node: ir.Node, value: ir.Value, facts: Facts, depth: int) -> Selection:
    if found := _step(node, facts):
        step, source = found
        before = selection_of(source, facts, depth)
        return before._replace(steps=(*before.steps, step))
    if kind(node) not in _MOVES:
        raise UnprovenError(f"{label(node)} computes")
    parts = [selection_of(each, facts, depth) for each in _moved_inputs(node)]
    if len({(each.source, each.steps) for each in parts}) > 1:
        raise UnprovenError(f"{label(node)} joins different tensors")
    numbers = _MOVES[kind(node)](node, value, [each.numbers for each in parts], facts)
    if numbers.shape != sample_shape(facts.shape(value)):
        raise UnprovenError(f"the shape of {label(node)} is not proven")
    return parts[0]._replace(numbers=numbers)


def _step(node: ir.Node, facts: Facts) -> tuple[Step, ir.Value] | None:
    name, dtype = kind(node), facts.dtype(node.outputs[0])
    if dtype is None:
        raise UnprovenError(f"the type of {label(node)} is unknown")
    if name in (*operators.CASTS, "Cos", "Sin", "Neg"):
        return Step(name, dtype), operand(node)
    for source, factor in itertools.permutations(operands(node)) if name == "Mul" else ():
        number = facts.number(factor) if dtype.is_floating_point() else None
        if number is not None and facts.shape(source) == facts.shape(node.outputs[0]):
            return Step(name, dtype, number), source
    return None


def _moved_inputs(node: ir.Node) -> list[ir.Value]:
    if kind(node) in ("ScatterND", "ScatterElements"):
        return [operand(node), operand(node, 2)]
    return operands(node)[1:] if kind(node) == "Where" else inputs_with_role(node, "data")


def _fixed(*found: Size | None) -> list[int]:
    if not all(isinstance(each, int) for each in found):
        raise UnprovenError("it selects along an axis whose size only the run knows")
    return [each for each in found if isinstance(each, int)]


def _fixed_axis(node: ir.Node, facts: Facts) -> int:
    axis = facts.axis(node)
    _fixed(*(facts.shape(each)[axis] for each in _moved_inputs(node)))
    return axis


def _indices(value: ir.Value, size: Size, facts: Facts) -> Array:
    """Return the elements of `value`, as indices into an axis of `size`.

    They are parts of a constant or a Range. Into an axis of any size, only its own count serves.
    """
    source, steps, numbers = selection_of(value, facts)
    counting = produced_by(source, "Range")
    if any(each != Step("Cast", INT64) for each in steps):
        raise UnprovenError(f"'{value.name}' is computed")
    if not isinstance(size, int):
        if counting is None or [*map(facts.size, operands(counting))] != [0, size, 1]:
            raise UnprovenError(f"'{value.name}' selects among the tokens")
        return numbers
    _fixed(*facts.shape(source))
    if counting is None:
        elements = np.array(facts.integers(source), int)
    else:
        elements = np.arange(*_fixed(*map(facts.size, operands(counting))))
    indices = np.asarray(elements[numbers])
    if ((indices < -size) | (indices >= size)).any():
        raise UnprovenError("an index is out of range")
    return np.asarray(indices % size)


def _runs(shape: Shape) -> list[Size]:
    """Return `shape` with the fixed sizes between those of the run multiplied out."""
    runs: list[Size] = [1]
    for size in shape:
        runs[-1:] = [runs[-1] * size] if isinstance(size, int) else [runs[-1], size, 1]
    return runs


def _reshaped(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    if _runs(facts.shape(operand(node))) != _runs(facts.shape(value)):
        raise UnprovenError(f"{label(node)} regroups tokens")
    return parts[0].reshape(sample_shape(facts.shape(value)))


def _transposed(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    return parts[0].transpose(permutation(node, parts[0].ndim))


def _broadcast(source: ir.Value, numbers: Array, shape: Shape, facts: Facts) -> Array:
    pairs = zip(reversed(facts.shape(source)), reversed(shape), strict=False)
    if any(old not in (1, new) for old, new in pairs):
        raise UnprovenError("only the run decides whether it is broadcast")
    return np.broadcast_to(numbers, sample_shape(shape))


def _expanded(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    return _broadcast(operand(node), parts[0], facts.shape(value), facts)


def _tiled(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    return np.tile(parts[0], facts.integers(operand(node, 1)))


def _joined(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    axis = _fixed_axis(node, facts)
    if len({each.shape[:axis] + each.shape[axis + 1 :] for each in parts}) > 1:
        raise UnprovenError(f"the parts of {label(node)} are not proven to fit")
    return np.concatenate(parts, axis)


def _split(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    ends = np.cumsum(_fixed(*split_lengths(node, facts)))
    return np.split(parts[0], ends, _fixed_axis(node, facts))[node.outputs.index(value)]


def _sliced(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    numbers, shape = parts[0], facts.shape(operand(node))
    for axis, kept in slice_ranges(node, facts).items():
        if (kept.start, kept.length, kept.step) != (0, shape[axis], 1):
            start, length, step, _ = _fixed(kept.start, kept.length, kept.step, shape[axis])
            numbers = numbers.take(start + step * np.arange(length), axis)
    return numbers


def _gathered(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    axis = _fixed_axis(node, facts)
    return np.asarray(parts[0].take(_indices(operand(node, 1), parts[0].shape[axis], facts), axis))


def _chosen(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    condition, *sources = operands(node)
    shape, pairs = facts.shape(value), zip(sources, parts, strict=True)
    is_first = _broadcast(condition, facts.data(condition), shape, facts)
    first, second = (_broadcast(source, numbers, shape, facts) for source, numbers in pairs)
    return np.where(is_first, first, second)


def _written(node: ir.Node, parts: Sequence[Array], places: Sequence[Array]) -> Array:
    """Return the first part, with the second at the indices `places` of its first axes."""
    numbers, updates = parts[0].copy(), parts[1]
    flat = np.ravel_multi_index(places, numbers.shape[: len(places)])
    if np.unique(flat).size < flat.size or attribute(node, "reduction", "none") != "none":
        raise UnprovenError(f"{label(node)} does not just replace elements")
    if updates.shape != flat.shape + numbers.shape[len(places) :]:
        raise UnprovenError(f"the inputs of {label(node)} are not proven to fit")
    numbers[tuple(places)] = updates
    return numbers


def _scattered_nd(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    """Exporters give a list of rows, or join one grid of indices for each axis."""
    indices, shape = operand(node, 1), facts.shape(operand(node))
    joining = produced_by(indices, "Concat")
    is_joined = joining is not None and facts.axis(joining) == facts.rank(indices) - 1
    grids = operands(joining) if joining and is_joined else [indices]
    rows = facts.shape(indices)[:-1]
    if len(grids) > len(shape) or any(facts.shape(each) != (*rows, 1) for each in grids):
        raise UnprovenError(f"the indices of {label(node)} are not given axis by axis")
    places = [_indices(grid, size, facts)[..., 0] for grid, size in zip(grids, shape, strict=False)]
    return _written(node, parts, places)


def _scattered(node: ir.Node, value: ir.Value, parts: Sequence[Array], facts: Facts) -> Array:
    axis, (whole, indices, updates) = _fixed_axis(node, facts), map(facts.shape, operands(node))
    if indices != updates or (*updates[:axis], whole[axis], *updates[axis + 1 :]) != whole:
        raise UnprovenError(f"{label(node)} does not replace whole slices")
    places: list[Array] = [*np.indices(parts[1].shape, sparse=True)]
    places[axis] = _indices(operand(node, 1), whole[axis], facts)
    return _written(node, parts, places)


_MOVES: dict[str, Callable[[ir.Node, ir.Value, Sequence[Array], Facts], Array]] = {
    **dict.fromkeys((*operators.RESHAPES, "Identity"), _reshaped),
    "Transpose": _transposed,
    "Expand": _expanded,
    "Tile": _tiled,
    "Concat": _joined,
    "Split": _split,
    "Slice": _sliced,
    "Gather": _gathered,
    "Where": _chosen,
    "ScatterND": _scattered_nd,
    "ScatterElements": _scattered,
}
