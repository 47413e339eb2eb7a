"""One head of a region, computed exactly in a finite field.

The field has no Exp. So the decay, and all that is made of it before an Exp, is held as its
exponential: a sum of such logarithms is then a product, and Exp changes nothing.
"""

import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.contraction import contraction
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    inputs_with_role,
    kind,
    label,
    operand,
    optional_input,
    permutation,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, Array
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.constants import Constants
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.field import MOST_TERMS, Field
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.grids import columns_of
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.lanes import Layout


class Tensor(NamedTuple):
    elements: Array
    is_logarithm: bool = False


class _Step(NamedTuple):
    """A node, with its float operands as elements of the field."""

    node: ir.Node
    inputs: list[Array]
    is_logarithm: bool
    field: Field


class Evaluator:
    def __init__(
        self, layouts: Mapping[ir.Value, Layout], constants: Constants, facts: Facts
    ) -> None:
        self._layouts, self._facts, self._constants = layouts, facts, constants
        self._rules: dict[str, Callable[[_Step], Array]] = {
            **dict.fromkeys(operators.RESHAPES, self._reshape),
            **dict.fromkeys(operators.CASTS, self._cast),
            **dict.fromkeys(("Identity", "Expand", "Split"), lambda step: step.inputs[0]),
            **dict.fromkeys(("MatMul", "Einsum"), self._contraction),
            "Add": lambda step: _sum(step, *step.inputs),
            "Concat": lambda step: np.concatenate(step.inputs, facts.axis(step.node)),
            "CumSum": self._running_sum,
            "Exp": _exponential,
            "Gather": self._gather,
            "Mul": lambda step: step.field.product(*_plain(step)),
            "Neg": lambda step: _negated(step, step.inputs[0]),
            "ReduceSum": self._reduce,
            "ScatterElements": self._scatter_elements,
            "ScatterND": self._scatter_slices,
            "Slice": self._slice,
            "Sub": lambda step: _sum(step, step.inputs[0], _negated(step, step.inputs[1])),
            "Transpose": _transpose,
            "Trilu": self._triangle,
            "Where": lambda step: np.where(self._one_head(step.node, 0), *step.inputs),
        }

    def run(
        self, nodes: Sequence[ir.Node], given: Mapping[ir.Value, Tensor], field: Field
    ) -> dict[ir.Value, Tensor]:
        known = dict(given)
        for node in nodes:
            step = self._step(node, known, field)
            result = self._rules[kind(node)](step)
            parts = self._parts(node, result) if kind(node) == "Split" else [result]
            is_logarithm = step.is_logarithm and kind(node) != "Exp"
            for value, part in zip(node.outputs, parts, strict=True):
                elements = np.broadcast_to(part, self._layouts[value].shape)
                known[value] = Tensor(elements, is_logarithm)
        return known

    def _step(self, node: ir.Node, known: Mapping[ir.Value, Tensor], field: Field) -> _Step:
        values = inputs_with_role(node, "data", "weights", "updates")
        kinds = {known[each].is_logarithm for each in values if each in known}
        if len(kinds) != 1:
            raise UnprovenError(f"{label(node)} mixes the logarithm of the decay with other values")
        step = _Step(node, [], kinds.pop(), field)
        inputs = [known[e].elements if e in known else self._constant(step, e) for e in values]
        return step._replace(inputs=inputs)

    def _constant(self, step: _Step, value: ir.Value) -> Array:
        """Any other number could round on purpose, which exact arithmetic would not show."""
        array = self._one_head(step.node, step.node.inputs.index(value)).astype(np.float64)
        if not np.isin(array, (0, -np.inf) if step.is_logarithm else (0, 1, -1)).all():
            raise UnprovenError(f"{label(step.node)} has a constant that is no part of the rule")
        return step.field.reduced((np.exp(array) if step.is_logarithm else array).astype(np.int64))

    def _one_head(self, node: ir.Node, index: int) -> Array:
        """Return a constant operand, which must be the same for all heads and rows."""
        value, (lanes, result) = operand(node, index), self._layouts[node.outputs[0]]
        array, shape = self._constants.of(value), list(self._facts.shape(value))
        if kind(node) in operators.CONTRACTIONS:  # The only constant there is a state of zeros.
            return array
        for axis in {lane.axis - len(result) for lane in lanes}:
            if array.ndim >= -axis:
                array = _alike_along(array, [axis], node)
            if len(shape) >= -axis and shape[axis] != 1:
                shape[axis] = result[axis]
        static = [size for size in shape if isinstance(size, int)]
        if static != shape:
            raise UnprovenError(f"'{value.name}' has a size that varies, besides its batch")
        return np.broadcast_to(array, static)

    def _shape(self, step: _Step) -> tuple[int, ...]:
        return self._layouts[step.node.outputs[0]].shape

    def _reshape(self, step: _Step) -> Array:
        return step.inputs[0].reshape(self._shape(step))

    def _cast(self, step: _Step) -> Array:
        before, after = map(self._facts.dtype, (operand(step.node), step.node.outputs[0]))
        if after not in (before, FLOAT) or before == ir.DataType.DOUBLE:
            raise UnprovenError(f"{label(step.node)} rounds on the way")
        return step.inputs[0]

    def _parts(self, split: ir.Node, whole: Array) -> list[Array]:
        axis = self._facts.axis(split)
        lengths = [self._layouts[each].shape[axis] for each in split.outputs]
        return np.split(whole, np.cumsum(lengths[:-1], dtype=np.int64), axis)

    def _slice(self, step: _Step) -> Array:
        (array,), shape = step.inputs, self._shape(step)
        for axis, (start, _, stride) in slice_ranges(step.node, self._facts).items():
            if not isinstance(start, int):
                raise UnprovenError(f"only the run decides what {label(step.node)} keeps")
            array = array.take(start + stride * np.arange(shape[axis]), axis)
        return array

    def _gather(self, step: _Step) -> Array:
        (array,), axis = step.inputs, self._facts.axis(step.node)
        indices = self._constants.whole(operand(step.node, 1))
        return array.take(_within(indices, array.shape[axis], step.node), axis)

    def _scatter_elements(self, step: _Step) -> Array:
        (array, updates), axis = _to_be_overwritten(step), self._facts.axis(step.node)
        written, whole = (self._facts.shape(operand(step.node, at)) for at in (1, 0))
        if any(written[e.axis] != whole[e.axis] for e in self._layouts[step.node.outputs[0]].lanes):
            raise UnprovenError(f"{label(step.node)} writes to only some heads or rows")
        indices = _within(self._one_head(step.node, 1), array.shape[axis], step.node)
        places: list[Array] = list(np.indices(indices.shape, sparse=True))
        places[axis] = indices
        array[tuple(places)] = updates
        return array

    def _scatter_slices(self, step: _Step) -> Array:
        array, updates = _to_be_overwritten(step)
        columns = columns_of(step.node, self._constants, self._facts)
        lanes = (each.axis for each in self._layouts[step.node.outputs[0]].lanes)
        # The axis of the grid for each lane that an index counts through.
        counted = {e: along for e in lanes for _, along in columns[e : e + 1] if along is not None}
        if counted and operand(step.node, 2) not in self._layouts:
            raise UnprovenError(f"{label(step.node)} has a constant that is no part of the rule")
        grid = updates.shape[: self._facts.rank(operand(step.node, 1)) - 1]
        places = []
        for axis, (indices, _) in enumerate(columns):
            if axis in counted:
                indices = np.indices(grid, sparse=True)[counted[axis]]
            elif indices is None:
                raise UnprovenError(f"{label(step.node)} mixes heads, or the rows of a batch")
            else:
                indices = _alike_along(indices, counted.values(), step.node)
            places.append(np.broadcast_to(_within(indices, array.shape[axis], step.node), grid))
        array[tuple(places)] = updates
        return array

    def _triangle(self, step: _Step) -> Array:
        offset = optional_input(step.node, 1)
        diagonal = 0 if offset is None else self._facts.integers(offset)[0]
        triangle = np.triu if attribute(step.node, "upper", 1) else np.tril
        is_kept = triangle(np.ones(self._shape(step)[-2:], bool), diagonal)
        return np.where(is_kept, step.inputs[0], int(step.is_logarithm))

    def _running_sum(self, step: _Step) -> Array:
        if attribute(step.node, "exclusive") or attribute(step.node, "reverse"):
            raise UnprovenError(f"{label(step.node)} is no plain running sum")
        (array,), axis = step.inputs, self._facts.integers(operand(step.node, 1))[0]
        if step.is_logarithm:
            return step.field.running_product(array, axis)
        return step.field.reduced(array.cumsum(axis))

    def _reduce(self, step: _Step) -> Array:
        (array,), axes = _plain(step), tuple(reduced_axes(step.node, self._facts))
        return step.field.reduced(array.sum(axes)).reshape(self._shape(step))

    def _contraction(self, step: _Step) -> Array:
        first, second = _plain(step)
        product = contraction(step.node, self._facts)
        if not (first.any() and second.any()):
            return np.zeros((), np.int64)
        if not all(each in self._layouts for each in product.operands):
            raise UnprovenError(f"{label(step.node)} has a constant that is no part of the rule")
        for array, labels in zip((first, second), product.labels, strict=True):
            if math.prod(array.shape[labels.index(each)] for each in product.summed) >= MOST_TERMS:
                raise UnprovenError(f"{label(step.node)} is too large for a proof")
        names = dict.fromkeys("".join(product.labels))
        letters = str.maketrans(dict(zip(names, string.ascii_letters, strict=False)))
        equation = f"{','.join(product.labels)}->{product.result}".translate(letters)
        return step.field.contraction(equation, first, second)


def _plain(step: _Step) -> list[Array]:
    if step.is_logarithm:
        raise UnprovenError(f"{label(step.node)} works on the logarithm of the decay")
    return step.inputs


def _exponential(step: _Step) -> Array:
    if not step.is_logarithm:
        raise UnprovenError(f"{label(step.node)} reads more than the decay")
    return step.inputs[0]


def _sum(step: _Step, first: Array, second: Array) -> Array:
    return step.field.reduced(first * second if step.is_logarithm else first + second)


def _negated(step: _Step, array: Array) -> Array:
    if not step.is_logarithm:
        return step.field.reduced(-array)
    if not array.all():
        raise UnprovenError(f"{label(step.node)} subtracts an infinity")
    return step.field.inverse(array)


def _transpose(step: _Step) -> Array:
    (array,) = step.inputs
    return array.transpose(permutation(step.node, array.ndim))


def _to_be_overwritten(step: _Step) -> tuple[Array, Array]:
    """Return a copy of a scatter's data, and its updates."""
    if attribute(step.node, "reduction", "none") != "none":
        raise UnprovenError(f"{label(step.node)} does not just overwrite")
    return step.inputs[0].copy(), step.inputs[1]


def _alike_along(array: Array, axes: Iterable[int], node: ir.Node) -> Array:
    """Return the one slice that `array` repeats along each of `axes`."""
    for axis in axes:
        first = array.take([0], axis)
        if not (array == first).all():
            raise UnprovenError(f"{label(node)} does not treat all heads and rows alike")
        array = first
    return array


def _within(indices: Array, size: int, node: ir.Node) -> Array:
    if not ((-size <= indices) & (indices < size)).all():
        raise UnprovenError(f"{label(node)} has an index beyond its data")
    return indices
