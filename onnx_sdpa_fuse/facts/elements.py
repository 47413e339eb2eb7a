"""One element of a tensor at a symbolic index, as a case distinction.

This is how masks are proven for every size at once: a window of 4,096 shows up as a condition on
the index, however short the sequences that anyone tried.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.stored_masks import StoredMask, read_mask
from onnx_sdpa_fuse.facts.value_rules import fill_of
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    axis_in,
    kind,
    label,
    operand,
    operands,
    optional_input,
    permutation,
)
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, Array, stored_tensor
from onnx_sdpa_fuse.symbolic import cases, sizes
from onnx_sdpa_fuse.symbolic.cases import OTHER, Case, Cases, Leaf, Read, always, exact
from onnx_sdpa_fuse.symbolic.indices import any_index, base_index, broadcast_index
from onnx_sdpa_fuse.symbolic.sizes import Polynomial, Shape, Size
from onnx_sdpa_fuse.symbolic.views import Copy, View

_MOST_DEPTH = 48
_MOST_STEPS = 2000


class Elements:
    """Booleans that cannot be seen through become `Read`s.

    With `reads_inputs`, so do other inputs of the model, which are then 0, 1 or `OTHER`.
    """

    def __init__(self, facts: Facts, *, reads_inputs: bool = False) -> None:
        self.facts = facts
        self._reads_inputs = reads_inputs
        self._known: dict[Read, Cases] = {}
        self._stored: dict[ir.Value, StoredMask | None] = {}
        self._everywhere: dict[ir.Value, Cases] = {}
        self._depth = 0
        self._steps = 0

    def of_view(self, view: View, index: Shape) -> Cases:
        inner = base_index(view, index)
        if isinstance(view.base, Copy):
            return self.of_view(view.base.view, broadcast_index(inner, view.base.view.shape))
        return self.at(view.base, inner) if isinstance(view.base, ir.Value) else always(None)

    def uniform(self, value: ir.Value) -> float | None:
        """The one number that fills `value`, whatever its shape."""
        if value not in self._everywhere:  # Each layer asks this of the mask that they share.
            self._everywhere[value] = self.at(value, self.anywhere(value))
        leaves = {case.leaf for case in self._everywhere[value]}
        leaf = leaves.pop() if len(leaves) == 1 else None
        return None if leaf is None or isinstance(leaf, Polynomial) else float(leaf)

    def anywhere(self, value: ir.Value) -> Shape:
        return tuple(map(any_index, self.facts.shape(value)))

    def broadcast(self, value: ir.Value, index: Shape) -> Cases:
        return self.at(value, broadcast_index(index, self.facts.shape(value)))

    def at(self, value: ir.Value, index: Shape) -> Cases:
        read = Read(self.facts.original(value), index)
        if read not in self._known:
            self._steps = self._steps + 1 if self._depth else 0
            self._depth += 1
            try:
                found = self._evaluate(read)
            except UnprovenError:
                found = always(None)
            self._depth -= 1
            self._known[read] = self._or_read(read, found)
        return self._known[read]

    def _or_read(self, read: Read, found: Cases) -> Cases:
        if all(case.leaf is not None or OTHER in case.answers.values() for case in found):
            return found
        either = [Case({read: 0}, 0), Case({read: 1}, 1)]
        if self.facts.dtype(read.value) == ir.DataType.BOOL:
            return either
        if self._reads_inputs and read.value.is_graph_input():
            return [*either, Case({read: OTHER}, None)]
        return found

    def _evaluate(self, read: Read) -> Cases:
        value, index = read.value, read.index
        dtype = self.facts.dtype(value)
        if len(index) != self.facts.rank(value):
            raise UnprovenError(f"the rank of '{value.name}' does not suit its reader")
        if (number := self.facts.number(value)) is not None:
            return always(rounded(dtype, number))
        node = value.producer()
        # A rule may know more of an element than that it is one.
        has_data = self.facts.raw(value).data is not None
        has_data = has_data and (self.facts.is_size(value) or kind(node) not in _RULES)
        if has_data and all(isinstance(at, int) for at in index):
            return always(rounded(dtype, _element(self.facts.data(value), index)))
        if stored_tensor(value) is not None:
            found = self._stored_at(value, index)
        elif node is None or kind(node) not in _RULES or value is not node.outputs[0]:
            raise UnprovenError(f"the elements of '{value.name}' are known only at run time")
        elif self._depth > _MOST_DEPTH or self._steps > _MOST_STEPS:
            raise UnprovenError(f"too many steps lead up to '{value.name}'")
        else:
            found = _RULES[kind(node)](self, node, index)
        return cases.apply(functools.partial(rounded, dtype), found)

    def _stored_at(self, value: ir.Value, index: Shape) -> Cases:
        if value not in self._stored:
            self._stored[value] = read_mask(value)
        stored = self._stored[value]
        return always(None) if stored is None else stored.at(index)


def _element(data: Array, index: Shape) -> Leaf:
    """None outside the tensor, where only cases that cannot occur lead."""
    pairs = zip(index, data.shape, strict=True)
    inside = [at for at, size in pairs if isinstance(at, int) and 0 <= at < size]
    element: Leaf = data.item(*inside) if len(inside) == data.ndim else None
    return element


def rounded(dtype: ir.DataType | None, leaf: Leaf) -> Leaf:
    """What is left of `leaf` in a tensor of `dtype`."""
    if leaf is None or dtype is None:
        return None
    if isinstance(leaf, Polynomial):
        return leaf if dtype in INDEX_TYPES else None
    if dtype == ir.DataType.BOOL:
        return int(leaf != 0)
    if not dtype.is_floating_point():
        return int(leaf) if math.isfinite(leaf) and dtype.min <= leaf <= dtype.max else None
    with np.errstate(all="ignore"):
        number = float(np.array(leaf, np.float64).astype(dtype.numpy()))
    return None if math.isnan(number) else number


Rule: TypeAlias = Callable[[Elements, ir.Node, Shape], Cases]


def arithmetic(function: Callable[[Any, Any], Any], first: Leaf, second: Leaf) -> Leaf:
    if isinstance(first, Polynomial) or isinstance(second, Polynomial):
        first, second = exact(first), exact(second)
    result: Leaf = None if first is None or second is None else function(first, second)
    return result


def on_numbers(function: Callable[[float, float], float]) -> Callable[[Leaf, Leaf], Leaf]:
    """`function`, with an unknown result for an expression in the index or the sizes."""
    return lambda first, second: (
        function(first, second)
        if isinstance(first, int | float) and isinstance(second, int | float)
        else None
    )


def divide(dividend: Leaf, divisor: Leaf) -> Leaf:
    return on_numbers(operator.truediv)(dividend, divisor) if divisor else None


def _elementwise(function: Callable[[Any, Any], Any]) -> Rule:
    def rule(elements: Elements, node: ir.Node, index: Shape) -> Cases:
        parts = [elements.broadcast(value, index) for value in operands(node)]
        combine = functools.partial(arithmetic, function)
        return functools.reduce(lambda one, other: cases.apply(combine, one, other), parts)

    return rule


def _at_least(first: Leaf, second: Leaf) -> Cases:
    if isinstance(first, int | float) and isinstance(second, int | float):
        return always(int(first >= second))
    difference = exact(arithmetic(operator.sub, first, second))
    return always(None) if difference is None else cases.not_negative(difference)


def _comparison(decide: Callable[[int, int], int]) -> Rule:
    """`decide` gets whether the first operand is at least, and at most, the second."""

    def compare(first: Leaf, second: Leaf) -> Cases:
        # Ask only what matters, so that no needless condition clutters the cases.
        above = _at_least(first, second) if decide(0, 1) != decide(1, 1) else always(1)
        below = _at_least(second, first) if decide(1, 0) != decide(1, 1) else always(1)
        return cases.apply(functools.partial(arithmetic, decide), above, below)

    return lambda elements, node, index: cases.bind(
        compare, *(elements.broadcast(value, index) for value in operands(node))
    )


def _unary(function: Callable[[Any], Any]) -> Rule:
    return lambda elements, node, index: cases.apply(
        lambda leaf: None if leaf is None else function(leaf), _first(elements, node, index)
    )


def _absolute(leaf: Leaf) -> Cases:
    if not isinstance(leaf, Polynomial):
        return always(leaf and abs(leaf))
    return cases.choose(cases.not_negative(leaf), always(leaf), always(-leaf))


def _first(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    return elements.broadcast(operand(node), index)


def _where(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    return cases.choose(*(elements.broadcast(value, index) for value in operands(node)))


def source_of(node: ir.Node, index: Shape, facts: Facts) -> tuple[ir.Value, Shape]:
    """Return the element that a node which only moves its data has at `index`."""
    source = operand(node)
    shape = facts.shape(source)
    if kind(node) in ("Identity", "Expand"):
        return source, broadcast_index(index, shape)
    if kind(node) in operators.RESHAPES:
        return source, _reshaped(index, facts.shape(node.outputs[0]), shape)
    if kind(node) == "Transpose":
        order = permutation(node, len(index))
        return source, tuple(index[order.index(axis)] for axis in range(len(index)))
    if kind(node) != "Slice":
        raise UnprovenError(f"the elements of {label(node)} are not followed")
    inner, resolve = list(index), facts.equalities.resolve
    for axis, (start, _, step) in slice_ranges(node, facts).items():
        inner[axis] = (
            any_index(shape[axis]) if start is None else resolve(start) + step * index[axis]
        )
    return source, tuple(inner)


def _moved(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    return elements.at(*source_of(node, index, elements.facts))


def _reshaped(index: Shape, shape: Shape, source: Shape) -> Shape:
    if [size for size in shape if size != 1] == [size for size in source if size != 1]:
        kept = iter(at for at, size in zip(index, shape, strict=True) if size != 1)
        return tuple(0 if size == 1 else next(kept) for size in source)
    return base_index(View(None, source, View.of(None, shape).axes), index)


def _concat(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    axis = elements.facts.axis(node)
    result: Cases = []
    start: Size = 0
    for value in operands(node):
        at, size = index[axis] - start, elements.facts.shape(value)[axis]
        if not (sizes.at_most(size, at) or sizes.at_most(at, -1)):
            part = elements.at(value, (*index[:axis], at, *index[axis + 1 :]))
            result = cases.choose(cases.not_negative(at), part, result) if result else part
        start += size
    return result or always(None)


def _tile(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    pairs = zip(index, elements.facts.shape(operand(node)), strict=True)
    inner = (at if sizes.at_most(at, size - 1) else any_index(size) for at, size in pairs)
    return elements.at(operand(node), tuple(inner))


def _running_sum(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    return always(0 if elements.uniform(operand(node)) == 0 else None)


def _position(leaf: Leaf, size: Size) -> Size:
    at = exact(leaf)
    if at is not None and sizes.at_most(at, -1):
        return at + size
    return at if at is not None and sizes.at_most(0, at) else any_index(size)


def _gather(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    shape = elements.facts.shape(operand(node))
    axis = elements.facts.axis(node)
    stop = axis + len(index) - len(shape) + 1

    def pick(leaf: Leaf) -> Cases:
        inner = (*index[:axis], _position(leaf, shape[axis]), *index[stop:])
        return elements.at(operand(node), inner)

    return cases.bind(pick, elements.at(operand(node, 1), index[axis:stop]))


def _gather_nd(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    shape = elements.facts.shape(operand(node))
    *outer, count = elements.facts.shape(operand(node, 1)) or (None,)
    if attribute(node, "batch_dims", 0) or not isinstance(count, int):
        raise UnprovenError(f"the indices of {label(node)} are not followed")

    def pick(*leaves: Leaf) -> Cases:
        return elements.at(operand(node), (*map(_position, leaves, shape), *index[len(outer) :]))

    parts = (elements.at(operand(node, 1), (*index[: len(outer)], at)) for at in range(count))
    return cases.bind(pick, *parts)


def _scatter(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    """The update at the same index if every element gets its own; else the old one or any."""
    if attribute(node, "reduction", "none") != "none":
        raise UnprovenError(f"{label(node)} combines its updates with the old elements")
    read, updates = Read(node.outputs[0], index), operand(node, 2)
    if _overwrites_in_place(elements, node):
        return elements.at(updates, index)
    is_written = [Case({read: 0}, 0), Case({read: 1}, 1)]
    written = elements.at(updates, elements.anywhere(updates))
    return cases.choose(is_written, written, elements.at(operand(node), index))


def _overwrites_in_place(elements: Elements, node: ir.Node) -> bool:
    """TorchScript writes `mask[..., :length] = new` with indices that each name their own place."""
    facts, (data, indices, updates) = elements.facts, operands(node)
    shape = facts.shape(data)
    if facts.shape(updates) != shape or facts.shape(indices) != (*shape, len(shape)):
        return False
    index = elements.anywhere(data)
    return all(
        [case.leaf for case in elements.at(indices, (*index, axis))] == [position]
        for axis, position in enumerate(index)
        if shape[axis] != 1
    )


def _range(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    start, step = (elements.facts.size(operand(node, at)) for at in (0, 2))
    return always(start + step * index[0])


def _triangle(elements: Elements, node: ir.Node, index: Shape) -> Cases:
    given, row = optional_input(node, 1), index[axis_in(len(index), -2, node)]
    above = index[-1] - row - (elements.facts.size(given) if given else 0)
    kept = cases.not_negative(above if attribute(node, "upper", 1) else -above)
    return cases.choose(kept, elements.at(operand(node), index), always(0))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Cast", "CastLike", "Expand"), _first),
    **dict.fromkeys((*operators.RESHAPES, "Slice", "Transpose"), _moved),
    "Abs": lambda elements, node, index: cases.bind(_absolute, _first(elements, node, index)),
    "Add": _elementwise(operator.add),
    "And": _elementwise(operator.mul),
    "Concat": _concat,
    "ConstantOfShape": lambda elements, node, index: always(float(fill_of(node))),
    "CumSum": _running_sum,
    "Div": _elementwise(divide),
    "Equal": _comparison(operator.and_),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Greater": _comparison(lambda above, below: 1 - below),
    "GreaterOrEqual": _comparison(lambda above, below: above),
    "Less": _comparison(lambda above, below: 1 - above),
    "LessOrEqual": _comparison(lambda above, below: below),
    "Max": _elementwise(on_numbers(max)),
    "Min": _elementwise(on_numbers(min)),
    "Mul": _elementwise(operator.mul),
    "Neg": _unary(operator.neg),
    "Not": _unary(lambda leaf: 1 - leaf),
    "Or": _elementwise(on_numbers(max)),
    "Range": _range,
    "ScatterND": _scatter,
    "Sub": _elementwise(operator.sub),
    "Tile": _tile,
    "Trilu": _triangle,
    "Where": _where,
    "Xor": _elementwise(on_numbers(operator.ne)),
}
