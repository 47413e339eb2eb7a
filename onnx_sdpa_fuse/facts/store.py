"""What is known about each value of one graph: type, shape and, if small, its elements."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .. import graphs, sizes
from ..sizes import Shape, Size, Symbol
from ..views import View
from .equalities import Equalities

# Tensors of up to this many elements are evaluated; shapes and scales are far smaller.
EVALUATION_LIMIT = 64
# Stored tensors of up to this many elements are read, and only when they feed a mask.
READING_LIMIT = 2**24

Array: TypeAlias = NDArray[Any]
INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


class UnknownError(Exception):
    """Something that a rule needs is not known."""


# An odd or malformed node makes a rule fail in any of these ways; its result is then unknown.
RULE_FAILURES = (UnknownError, ArithmeticError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class Fact:
    """Index tensors hold `Size`s in an array of objects; all others hold plain numbers."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    data: Array | None = None


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind a Constant, or behind an initializer that no input overrides."""
    if value.is_graph_input() or not (value.is_initializer() or value.producer()):
        return None
    node = graphs.produced_by(value, "Constant")
    if node is None:
        return value.const_value if value.is_initializer() else None
    return None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(value)


def stored_array(value: ir.Value, limit: int) -> Array | None:
    tensor = stored_tensor(value)
    if tensor is None or tensor.size > limit or tensor.dtype == ir.DataType.STRING:
        return None
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    if not tensor.base_dir:
        return None  # A proto loaded without its data does not say where that is.
    try:
        array = np.array(tensor.numpy())
    except (OSError, ValueError):
        return None  # onnx-ir declines some files that onnxruntime reads, such as hard links.
    tensor.release()
    return array


def constant_fact(dtype: ir.DataType, data: Array) -> Fact:
    data = np.asarray(data)
    if dtype in INDEX_TYPES:
        return Fact(dtype, data.shape, data.astype(object))
    return Fact(dtype, data.shape, data.astype(dtype.numpy()))


class Facts:
    """Facts about the values that one graph can see. `infer` fills it in."""

    def __init__(self, opset: int, outer: Facts | None = None) -> None:
        self.opset = opset
        self.equalities: Equalities = Equalities(outer.equalities if outer else None)
        self._facts: dict[ir.Value, Fact] = outer._facts if outer else {}
        self._twins: dict[ir.Value, ir.Value] = outer._twins if outer else {}
        # Values that do not change with the model's inputs.
        self.fixed: set[ir.Value] = outer.fixed if outer else set()

    def record(self, value: ir.Value, fact: Fact, twin: ir.Value | None = None) -> None:
        self._facts[value] = fact
        self._twins[value] = twin or value

    def is_live(self, node: ir.Node) -> bool:
        return node.outputs[0] in self._facts

    def raw(self, value: ir.Value) -> Fact:
        return self._facts.get(value, Fact())

    def original(self, value: ir.Value) -> ir.Value:
        """The first value in scope that is computed in the same way, as masks are in each layer."""
        return self._twins.get(value, value)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.raw(value).dtype

    def has_shape(self, value: ir.Value) -> bool:
        return self.raw(value).shape is not None

    def shape(self, value: ir.Value) -> Shape:
        shape = self.raw(value).shape
        if shape is None:
            raise UnknownError(f"the rank of '{value.name}' is unknown")
        return tuple(map(self.equalities.resolve, shape))

    def view(self, value: ir.Value) -> View:
        return View.of(self.original(value), self.shape(value))

    def data(self, value: ir.Value) -> Array:
        data = self.raw(value).data
        if data is None:
            raise UnknownError(f"'{value.name}' is known only at run time")
        if data.dtype != object:
            return data
        return object_array([self.equalities.resolve(each) for each in data.flat], data.shape)

    def sizes(self, value: ir.Value) -> list[Size]:
        return list(self.data(value).flat)

    def integers(self, value: ir.Value) -> list[int]:
        found = self.sizes(value)
        if any(isinstance(each, sizes.Polynomial) for each in found):
            raise UnknownError(f"'{value.name}' is known only at run time")
        return [int(each) for each in found if not isinstance(each, sizes.Polynomial)]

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
        if (given := graphs.optional_input(node, index)) is not None:
            return self.integers(given)
        found = graphs.attribute(node, name)
        return None if found is None else list(found)


def object_array(elements: list[Size], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(shape)


def fresh(value: ir.Value, axis: int, lowest: int = 1) -> Size:
    """A size that nothing is known of, except where to read it."""
    return sizes.of(Symbol("?", lowest, source=value, position=axis))
