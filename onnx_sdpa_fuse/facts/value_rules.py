"""Elements of small tensors: the arithmetic that exporters do on shapes and scales."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from .. import sizes
from ..graphs import attribute, operand, operands
from ..sizes import Size
from .shape_rules import shape_slice, slice_ranges
from .store import INDEX_TYPES, Array, Facts, UnknownError, object_array

# A rule may return its elements in any shape that reshapes or broadcasts to the output's.
Rule: TypeAlias = Callable[[ir.Node, Facts], Array]


def _numeric(value: ir.Value, facts: Facts) -> Array:
    data = facts.data(value)
    return np.array(facts.integers(value)).reshape(data.shape) if data.dtype == object else data


def _on_numbers(function: Callable[..., Any]) -> Rule:
    return lambda node, facts: function(*(_numeric(value, facts) for value in operands(node)))


def _on_sizes(symbolic: Callable[[Size, Size], object], numeric: Callable[..., Any]) -> Rule:
    def rule(node: ir.Node, facts: Facts) -> Array:
        arrays = [facts.data(value) for value in operands(node)]
        function = np.frompyfunc(symbolic, 2, 1) if arrays[0].dtype == object else numeric
        return np.asarray(functools.reduce(function, arrays))

    return rule


def _divide(dividend: Size, divisor: Size) -> Size:
    if not (sizes.at_most(0, dividend) and sizes.at_most(1, divisor)):
        raise UnknownError  # Div rounds towards zero, unlike the floor.
    return sizes.derive("floor", dividend, divisor)


def _equal(first: Size, second: Size) -> bool:
    if first == second or sizes.at_most(first + 1, second) or sizes.at_most(second + 1, first):
        return first == second
    raise UnknownError


def _less(first: Size, second: Size) -> bool:
    if sizes.at_most(first + 1, second) or sizes.at_most(second, first):
        return not sizes.at_most(second, first)
    raise UnknownError


def _unchanged(node: ir.Node, facts: Facts) -> Array:
    return facts.data(operand(node))


def _absolute(node: ir.Node, facts: Facts) -> Array:
    data = _unchanged(node, facts)
    if data.dtype != object:
        return np.asarray(np.abs(data))
    return object_array([sizes.derive("max", each, -each) for each in data.flat], data.shape)


def _cast(node: ir.Node, facts: Facts) -> Array:
    to = attribute(node, "to") or facts.dtype(operand(node, 1))
    if to is None:
        raise UnknownError
    if to in INDEX_TYPES and facts.dtype(operand(node)) in INDEX_TYPES:
        return _unchanged(node, facts)
    return _numeric(operand(node), facts).astype(ir.DataType(to).numpy())


def _shape(node: ir.Node, facts: Facts) -> Array:
    shape = shape_slice(node, facts)
    return object_array(list(shape), (len(shape),))


def _gather(node: ir.Node, facts: Facts) -> Array:
    indices = facts.integers(operand(node, 1))
    return np.take(_unchanged(node, facts), indices, attribute(node, "axis", 0))


def _slice(node: ir.Node, facts: Facts) -> Array:
    data = _unchanged(node, facts)
    for axis, (start, length, step) in slice_ranges(node, facts).items():
        if not (isinstance(start, int) and isinstance(length, int)):
            raise UnknownError
        data = np.take(data, np.arange(length) * step + start, axis)
    return data


def _concat(node: ir.Node, facts: Facts) -> Array:
    return np.concatenate([facts.data(value) for value in operands(node)], attribute(node, "axis"))


def fill_of(node: ir.Node) -> Array:
    """The element that a ConstantOfShape repeats."""
    tensor = attribute(node, "value")
    return np.zeros((), np.float32) if tensor is None else np.asarray(tensor.numpy()).reshape(())


def _reduce_product(node: ir.Node, facts: Facts) -> Array:
    if len(facts.shape(operand(node))) != 1 or attribute(node, "noop_with_empty_axes"):
        raise UnknownError
    return object_array([sizes.product(facts.sizes(operand(node)))], ())


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"), _unchanged),
    "Abs": _absolute,
    "Add": _on_sizes(operator.add, np.add),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concat,
    "ConstantOfShape": lambda node, facts: fill_of(node),
    "Div": _on_sizes(_divide, np.divide),
    "Equal": _on_sizes(_equal, np.equal),
    "Gather": _gather,
    "Greater": _on_sizes(lambda first, second: _less(second, first), np.greater),
    "Less": _on_sizes(_less, np.less),
    "Max": _on_sizes(functools.partial(sizes.derive, "max"), np.maximum),
    "Min": _on_sizes(functools.partial(sizes.derive, "min"), np.minimum),
    "Mod": lambda node, facts: _on_numbers(np.fmod if attribute(node, "fmod") else np.mod)(
        node, facts
    ),
    "Mul": _on_sizes(operator.mul, np.multiply),
    "Neg": lambda node, facts: np.asarray(-_unchanged(node, facts)),
    "Not": _on_numbers(np.logical_not),
    "Pow": _on_numbers(np.power),
    "Reciprocal": _on_numbers(np.reciprocal),
    "ReduceProd": _reduce_product,
    "Shape": _shape,
    "Slice": _slice,
    "Sqrt": _on_numbers(np.sqrt),
    "Sub": _on_sizes(operator.sub, np.subtract),
    "Transpose": lambda node, facts: _unchanged(node, facts).transpose(attribute(node, "perm")),
    "Where": lambda node, facts: np.where(*(facts.data(value) for value in operands(node))),
}
