"""A term of the scores as a table by head and by the distance from the query back to the key.

T5's buckets are such a table. So is ALiBi, but for a number in each row, which a Softmax ignores.
The term is followed back to whole numbers, which are proven to be one coordinate of the key for
every size. Only then is it computed, for each value of that coordinate.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.elements import Elements, source_of
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.computed import Step, evaluate
from onnx_sdpa_fuse.graph.queries import attribute, data_sources, kind, label, operand, operands
from onnx_sdpa_fuse.graph.tensors import BOOL, INDEX_TYPES, INT64, Array, stored_array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.cache.premises import last_rows_of_a_table
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.indices import any_index, broadcast_index
from onnx_sdpa_fuse.symbolic.sizes import Polynomial, Shape, Size, Symbol

_MOST_DEPTH = 64
_ELEMENTWISE = operators.BROADCASTING | operators.POINTWISE
_ON_POLYNOMIALS: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Cast": lambda first: first,
}


class Coordinate(enum.Enum):
    """Ways to say where a key stands."""

    DISTANCE = enum.auto()  # Columns back from the query.
    FROM_THE_END = enum.auto()  # Columns back from the last key.
    COLUMN = enum.auto()
    COUNT = enum.auto()  # Real tokens before it.


class _Table(NamedTuple):
    numbers: Array  # [heads or 1, capacity or 1]
    coordinate: Coordinate | None  # None if it is the same for all keys.


_Element: TypeAlias = Size | _Table


class ByDistance(NamedTuple):
    table: Array  # [heads, capacity] of float32
    counted_mask: ir.Value | None  # The distance counts only its real tokens; else all columns.


class Distances:
    """Reads terms at a key that `index` names, and that is visible: `mask` holds 1 there."""

    def __init__(self, block: Block, facts: Facts, mask: ir.Value | None, capacity: int) -> None:
        self._block, self._facts, self._mask, self._capacity = block, facts, mask, capacity
        self._elements = Elements(facts)
        self.index = tuple(map(any_index, block.shape, "bhij"))
        self._place = sizes.of(Symbol("place", 0))
        self._count = sizes.of(Symbol("count", 0))
        self._at = functools.cache(self._evaluate)

    def by_distance(self, value: ir.Value, index: Shape) -> ByDistance:
        numbers, coordinate = self._table(self._at(value, index, 0))
        numbers = np.broadcast_to(numbers.astype(np.float32), (self._block.heads, self._capacity))
        if not np.isfinite(numbers).all():
            raise UnprovenError("its position bias is not finite")
        if coordinate is Coordinate.DISTANCE:
            return ByDistance(numbers, None)
        slopes = self._slopes(numbers)
        falling = slopes if coordinate is Coordinate.FROM_THE_END else -slopes
        table = (falling * np.arange(self._capacity)).astype(np.float32)
        return ByDistance(table, self._mask if coordinate is Coordinate.COUNT else None)

    def _slopes(self, numbers: Array) -> Array:
        """Only on a straight line does a shift of all positions add the same to a whole row."""
        first, steps = numbers[:, :1].astype(np.float64), np.arange(self._capacity)
        slopes: Array = (numbers[:, -1:] - first) / max(self._capacity - 1, 1)
        rounding = 2 * self._block.dtype.eps * (np.abs(numbers) + np.abs(first))
        if (np.abs(first + slopes * steps - numbers) > rounding).any():
            raise UnprovenError("its position bias depends on more than the distance to the key")
        return slopes

    def _evaluate(self, value: ir.Value, index: Shape, depth: int) -> _Element:
        facts, node = self._facts, value.producer()
        if facts.dtype(value) in INDEX_TYPES:
            first, *others = self._elements.at(value, index)
            if not others and isinstance(first.leaf, int | Polynomial):
                return first.leaf
        if (number := self._elements.uniform(value)) is not None:
            return _Table(np.full((1, 1), number, (facts.dtype(value) or INT64).numpy()), None)
        if (stored := stored_array(value, READING_LIMIT)) is not None:
            return self._picked(stored, index)
        if self._is_the_mask(value, index):
            return 1
        if node is None or depth > _MOST_DEPTH:
            raise UnprovenError(f"its position bias depends on '{value.name}'")
        if kind(node) in _ELEMENTWISE:
            sources = ((e, broadcast_index(index, facts.shape(e))) for e in operands(node))
            return self._applied(node, [self._at(*each, depth + 1) for each in sources])
        if kind(node) == "Gather":
            return self._gathered(node, index, depth)
        if kind(node) == "CumSum" and self._counts_real_tokens(node, index):
            return self._count if attribute(node, "exclusive", 0) else self._count + 1
        return self._at(*self.source_of(node, index), depth + 1)

    def source_of(self, node: ir.Node, index: Shape) -> tuple[ir.Value, Shape]:
        source, inner = source_of(node, index, self._facts)
        keys, found = self._block.keys, list(inner)
        for axis, rows in last_rows_of_a_table(node, keys, self._facts):
            if rows < self._capacity:
                raise UnprovenError(f"its position bias covers only {rows:,} keys")
            found[axis] = rows - keys + index[axis]
        return source, tuple(found)

    def _is_the_mask(self, value: ir.Value, index: Shape) -> bool:
        row, _, _, key = self.index
        return value is self._mask and index == (row, key)

    def _counts_real_tokens(self, node: ir.Node, index: Shape) -> bool:
        facts = self._facts

        def uncast(value: ir.Value) -> list[ir.Value]:
            is_whole = facts.dtype(value) in (*INDEX_TYPES, BOOL)
            return data_sources(value, ("Cast", "Identity")) if is_whole else []

        *_, source = walk([operand(node)], uncast)
        is_along_keys = facts.number(operand(node, 1)) in (1, -1)
        is_forward = is_along_keys and not attribute(node, "reverse", 0)
        return is_forward and self._is_the_mask(source, index)

    def _applied(self, node: ir.Node, inputs: list[_Element]) -> _Element:
        dtype = self._facts.dtype(node.outputs[0]) or INT64
        is_whole = dtype in INDEX_TYPES and not any(isinstance(e, _Table) for e in inputs)
        if is_whole and kind(node) in _ON_POLYNOMIALS:
            return _ON_POLYNOMIALS[kind(node)](*inputs)
        tables = list(map(self._table, inputs))
        feed = {
            str(value.name): table.numbers.astype((self._facts.dtype(value) or INT64).numpy())
            for value, table in zip(operands(node), tables, strict=True)
        }
        if kind(node) == "Clip":  # It takes its bounds only as scalars.
            feed |= {str(e.name): feed[str(e.name)].reshape(()) for e in operands(node)[1:]}
        shape = np.broadcast_shapes(*(each.numbers.shape for each in tables))
        step = Step(ir.serde.serialize_node(node), str(node.outputs[0].name), dtype, shape)
        return _Table(evaluate(step, feed, self._facts.opset), _common_coordinate(tables))

    def _gathered(self, node: ir.Node, index: Shape, depth: int) -> _Table:
        data, axis = stored_array(operand(node), READING_LIMIT), self._facts.axis(node)
        if data is None:
            raise UnprovenError(f"{label(node)} looks its position bias up in no stored table")
        stop = axis + self._facts.rank(operand(node, 1))
        picks = self._at(operand(node, 1), index[axis:stop], depth + 1)
        return self._picked(data, (*index[:axis], picks, *index[stop:]))

    def _picked(self, data: Array, index: tuple[_Element, ...]) -> _Table:
        tables = list(map(self._table, index))
        for at, (picks, _), size in zip(index, tables, data.shape, strict=True):
            lowest = -size if isinstance(at, _Table) else 0  # Only a Gather counts from the end.
            if picks.min() < lowest or picks.max() >= size:
                raise UnprovenError(f"its position bias covers fewer than {self._capacity:,} keys")
        picked = data[tuple(each.numbers for each in tables)]
        return _Table(np.atleast_2d(picked), _common_coordinate(tables))

    def _table(self, element: _Element) -> _Table:
        if isinstance(element, _Table):
            return element
        block, (_, head, query, key), place = self._block, self.index, self._place
        readings: dict[Coordinate | None, dict[Size, Size]] = {
            None: {},
            Coordinate.DISTANCE: {key: block.past + query - place},
            Coordinate.FROM_THE_END: {key: block.keys - 1 - place},
            Coordinate.COLUMN: {key: place},
            Coordinate.COUNT: {self._count: place},
        }
        grid = {head: np.arange(block.heads)[:, None], place: np.arange(self._capacity)[None]}
        for coordinate, reading in readings.items():
            size = sizes.assuming(element, reading)
            if all(sizes.of(atom) in grid for atom in sizes.atoms(size)):
                numbers = np.zeros((1, 1), np.int64)
                for monomial, count in sizes.terms(size).items():
                    numbers = numbers + count * math.prod(grid[sizes.of(e)] for e in monomial)
                return _Table(numbers, coordinate)
        raise UnprovenError("its position bias depends on more than the distance to the key")


def _common_coordinate(tables: list[_Table]) -> Coordinate | None:
    found = {each.coordinate for each in tables} - {None}
    if len(found) > 1:
        raise UnprovenError("its position bias depends on more than the distance to the key")
    return next(iter(found), None)
