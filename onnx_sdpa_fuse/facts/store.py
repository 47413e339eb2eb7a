"""What is known about each value of one graph: type, shape and, if small, its elements."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, Array
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.equalities import Equalities
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size, Symbol
from onnx_sdpa_fuse.symbolic.views import View

# Tensors of up to this many elements are evaluated; shapes and scales are far smaller.
EVALUATION_LIMIT = 64
# Stored tensors of up to this many elements are read, and only when they feed a mask.
READING_LIMIT = 2**24


@dataclass(frozen=True, eq=False)
class Fact:
    """Index tensors hold `Size`s in an array of objects; all others hold plain numbers."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    data: Array | None = None


def constant_fact(dtype: ir.DataType, data: Array) -> Fact:
    data = np.asarray(data)
    if dtype in INDEX_TYPES:
        return Fact(dtype, data.shape, data.astype(object))
    return Fact(dtype, data.shape, data.astype(dtype.numpy()))


_NOTHING_KNOWN = Fact()


class Facts:
    """Facts about the values that one graph can see. `infer` fills it in."""

    def __init__(self, opset: int, outer: Facts | None = None) -> None:
        self.opset = opset
        self.equalities: Equalities = Equalities(outer.equalities if outer else None)
        self._facts: dict[ir.Value, Fact] = outer._facts if outer else {}
        self._originals: dict[ir.Value, ir.Value] = outer._originals if outer else {}
        # Values that do not change with the model's inputs.
        self.constants: set[ir.Value] = outer.constants if outer else set()

    def record(self, value: ir.Value, fact: Fact, original: ir.Value | None = None) -> None:
        self._facts[value] = fact
        self._originals[value] = original or value

    def is_live(self, node: ir.Node) -> bool:
        return not self._facts.keys().isdisjoint(node.outputs)

    def raw(self, value: ir.Value) -> Fact:
        return self._facts.get(value, _NOTHING_KNOWN)

    def original(self, value: ir.Value) -> ir.Value:
        """The first value in scope that is computed in the same way, as masks are in each layer."""
        return self._originals.get(value, value)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.raw(value).dtype

    def has_shape(self, value: ir.Value) -> bool:
        return self.raw(value).shape is not None

    def shape(self, value: ir.Value) -> Shape:
        fact, answers = self.raw(value), self.equalities.answers
        if fact.shape is None:
            raise UnprovenError(f"the rank of '{value.name}' is unknown")
        if fact not in answers:
            answers[fact] = tuple(map(self.equalities.resolve, fact.shape))
        shape: Shape = answers[fact]
        return shape

    def rank(self, value: ir.Value) -> int:
        shape = self.raw(value).shape
        return len(self.shape(value) if shape is None else shape)

    def axis(self, node: ir.Node, default: int = 0) -> int:
        """The attribute `axis` of `node`, counted from the front of its first input."""
        rank = self.rank(queries.operand(node))
        return queries.axis_in(rank, queries.attribute(node, "axis", default), node)

    def view(self, value: ir.Value) -> View:
        return View.of(self.original(value), self.shape(value))

    def data(self, value: ir.Value) -> Array:
        fact, answers = self.raw(value), self.equalities.answers
        if fact.data is None:
            raise UnprovenError(f"'{value.name}' is known only at run time")
        if fact.data.dtype != object:
            return fact.data
        if (fact, "data") not in answers:
            elements = [self.equalities.resolve(each) for each in fact.data.flat]
            answers[fact, "data"] = object_array(elements, fact.data.shape)
        data: Array = answers[fact, "data"]
        return data

    def is_size(self, value: ir.Value) -> bool:
        """Whether every element of `value` is known, as a number or in terms of shapes."""
        data = self.raw(value).data
        if data is None or data.dtype != object:
            return data is not None
        symbols = (symbol for size in self.sizes(value) for symbol in sizes.symbols(size))
        return not any(symbol.is_element for symbol in symbols)

    def is_same(self, first: Fact, second: Fact) -> bool:
        """Whether two facts say the same."""
        return first is second or self._spelled(first) == self._spelled(second)

    def _spelled(self, fact: Fact) -> tuple[object, ...]:
        resolve, data = self.equalities.resolve, fact.data
        shape = None if fact.shape is None else tuple(map(resolve, fact.shape))
        if data is None:
            return fact.dtype, shape
        elements = tuple(map(resolve, data.flat)) if data.dtype == object else data.tobytes()
        return fact.dtype, shape, elements

    def spelling(self, value: ir.Value) -> Hashable:
        """Return a key that is equal for small tensors of equal type, shape and elements."""
        fact, answers = self.raw(value), self.equalities.answers
        if (fact, "spelling") not in answers:
            answers[fact, "spelling"] = self._spelled(fact)
        key: Hashable = answers[fact, "spelling"]
        return key

    def sizes(self, value: ir.Value) -> list[Size]:
        if self.dtype(value) not in INDEX_TYPES:
            raise UnprovenError(f"'{value.name}' does not hold sizes")
        return list(self.data(value).flat)

    def integers(self, value: ir.Value) -> list[int]:
        found = self.sizes(value)
        if any(isinstance(each, sizes.Polynomial) for each in found):
            raise UnprovenError(f"'{value.name}' is known only at run time")
        return [each for each in found if isinstance(each, int)]

    def size(self, value: ir.Value) -> Size:
        found = self.sizes(value)
        if len(found) != 1:
            raise UnprovenError(f"'{value.name}' is not one number")
        return found[0]

    def number(self, value: ir.Value) -> float | None:
        """The one number that fills a small constant."""
        if self.raw(value).data is None:
            return None
        found = set(self.data(value).flat)
        if len(found) != 1 or isinstance(only := found.pop(), sizes.Polynomial):
            return None
        return None if math.isnan(only) else float(only)

    def axes(self, node: ir.Node, name: str = "axes", index: int = 1) -> list[int] | None:
        """A list that old opsets pass as an attribute and new ones as an input."""
        if (given := queries.optional_input(node, index)) is not None:
            return self.integers(given)
        found = queries.attribute(node, name)
        return None if found is None else list(found)


def object_array(elements: list[Size], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(shape)


def fresh(value: ir.Value, axis: int, lowest: int = 1) -> Size:
    """A size that nothing is known of, except where to read it."""
    return sizes.of(Symbol("?", lowest, source=value, position=axis))
