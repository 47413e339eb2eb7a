"""Elements of small tensors: the arithmetic that exporters do on shapes and scales."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import shape_slice, slice_ranges
from onnx_sdpa_fuse.facts.store import Facts, object_array
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    axis_in,
    is_new,
    kind,
    label,
    operand,
    operands,
    optional_input,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, Array
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

# A rule may return its elements in any shape that reshapes or broadcasts to the output's.
Rule: TypeAlias = Callable[[ir.Node, Facts], Array]


def _elements(value: ir.Value, facts: Facts) -> Array:
    return facts.data(value)


def _numeric(value: ir.Value, facts: Facts) -> Array:
    data = facts.data(value)
    return np.array(facts.integers(value)).reshape(data.shape) if data.dtype == object else data


def _on_numbers(function: Callable[..., Any]) -> Rule:
    return lambda node, facts: function(*_broadcastable(node, facts, _numeric))


def _broadcastable(
    node: ir.Node, facts: Facts, read: Callable[[ir.Value, Facts], Array] = _elements
) -> list[Array]:
    arrays = [read(value, facts) for value in operands(node)]
    for dims in itertools.zip_longest(*(each.shape[::-1] for each in arrays), fillvalue=1):
        if len(set(dims) - {1}) > 1:
            raise UnprovenError(f"the inputs of {label(node)} do not broadcast")
    return arrays


def _on_sizes(symbolic: Callable[[Size, Size], object], numeric: Callable[..., Any]) -> Rule:
    def rule(node: ir.Node, facts: Facts) -> Array:
        arrays = _broadcastable(node, facts)
        if len({each.dtype for each in arrays}) > 1 or arrays[0].dtype == bool:
            raise UnprovenError(f"the inputs of {label(node)} are not numbers of one type")
        function = np.frompyfunc(symbolic, 2, 1) if arrays[0].dtype == object else numeric
        return np.asarray(functools.reduce(function, arrays))

    return rule


def _divide(dividend: Size, divisor: Size) -> Size:
    if not (sizes.at_most(0, dividend) and sizes.at_most(1, divisor)):
        raise UnprovenError("a quotient may be negative, where Div does not round down")
    return sizes.derive("floor", dividend, divisor)


def _modulo(node: ir.Node, facts: Facts) -> Array:
    """Models pad an image to whole windows with it."""
    numeric: Callable[..., Any] = np.fmod if attribute(node, "fmod") else np.mod

    def rest(dividend: Size, divisor: Size) -> Size:
        if isinstance(dividend, int) and isinstance(divisor, int) and divisor:
            return int(numeric(dividend, divisor))
        if attribute(node, "fmod") and not sizes.at_most(0, dividend):
            raise UnprovenError("a remainder may be negative")
        return _remainder(dividend, divisor)

    return _on_sizes(rest, numeric)(node, facts)


def _remainder(dividend: Size, divisor: Size) -> Size:
    """Whole multiples go first, so that `n + (8 - n % 8) % 8` is `8 * ((n + 7) // 8)`."""
    _, rest = sizes.divide_with_rest(dividend, divisor)
    if sizes.at_most(rest, 0):
        return rest + divisor * _divide(divisor - 1 - rest, divisor)
    return rest - divisor * _divide(rest, divisor)


def _equal(first: Size, second: Size) -> bool:
    if first == second or sizes.at_most(first + 1, second) or sizes.at_most(second + 1, first):
        return first == second
    raise UnprovenError("only the run decides whether two sizes are equal")


def _less(first: Size, second: Size) -> bool:
    if sizes.at_most(first + 1, second) or sizes.at_most(second, first):
        return not sizes.at_most(second, first)
    raise UnprovenError("only the run decides which of two sizes is less")


def _unchanged(node: ir.Node, facts: Facts) -> Array:
    return facts.data(operand(node))


def _absolute(node: ir.Node, facts: Facts) -> Array:
    data = _unchanged(node, facts)
    if data.dtype != object:
        return np.asarray(np.abs(data))
    return object_array([sizes.derive("max", each, -each) for each in data.flat], data.shape)


def _cast(node: ir.Node, facts: Facts) -> Array:
    to = attribute(node, "to") or facts.dtype(operand(node, 1))
    if to is None or to == ir.DataType.STRING:
        raise UnprovenError(f"{label(node)} gives no numbers of a known type")
    if to in INDEX_TYPES and facts.dtype(operand(node)) in INDEX_TYPES:
        return _unchanged(node, facts)
    return _numeric(operand(node), facts).astype(ir.DataType(to).numpy())


def _shape(node: ir.Node, facts: Facts) -> Array:
    shape = shape_slice(node, facts)
    return object_array(list(shape), (len(shape),))


def _gather(node: ir.Node, facts: Facts) -> Array:
    data, axis = _unchanged(node, facts), facts.axis(node)
    if data.shape == (1,):  # Any index that does not fail picks the one element.
        return data
    indices = [axis_in(data.shape[axis], at, node) for at in facts.integers(operand(node, 1))]
    return np.take(data, np.array(indices, np.int64), axis)


def _slice(node: ir.Node, facts: Facts) -> Array:
    data = _unchanged(node, facts)
    for axis, (start, length, step) in slice_ranges(node, facts).items():
        if not (isinstance(start, int) and isinstance(length, int)):
            raise UnprovenError(f"only the run decides what {label(node)} keeps")
        data = np.take(data, np.arange(length) * step + start, axis)
    return data


def _concat(node: ir.Node, facts: Facts) -> Array:
    parts, axis = [facts.data(value) for value in operands(node)], facts.axis(node)
    if len({(each.ndim, *each.shape[:axis], *each.shape[axis + 1 :]) for each in parts}) > 1:
        raise UnprovenError(f"the inputs of {label(node)} do not fit each other")
    return np.concatenate(parts, axis)


def _transpose(node: ir.Node, facts: Facts) -> Array:
    data = _unchanged(node, facts)
    return data.transpose(permutation(node, data.ndim))


def _clip(node: ir.Node, facts: Facts) -> Array:
    bounds = (optional_input(node, at) for at in (1, 2))
    low, high = (None if each is None else _numeric(each, facts) for each in bounds)
    data = _numeric(operand(node), facts)
    if node.attributes or any(each is not None and each.size != 1 for each in (low, high)):
        raise UnprovenError(f"the bounds of {label(node)} are not single numbers")
    data = data if low is None else np.maximum(data, low)
    return np.asarray(data if high is None else np.minimum(data, high))


def _power(base: Array, exponent: Array) -> Array:
    return np.asarray(np.power(base.astype(np.float64), exponent).astype(base.dtype))


def _where(node: ir.Node, facts: Facts) -> Array:
    """Also the minimum, maximum or broadcast of two sizes, as `Builder` spells them."""
    condition, *choices = operands(node)
    if _is_broadcast(node, facts):
        return object_array([sizes.derive("broadcast", *map(facts.size, choices))], ())
    comparison = produced_by(condition, "Less", "Greater")
    if comparison is not None and operands(comparison) == choices:
        return RULES["Min" if kind(comparison) == "Less" else "Max"](comparison, facts)
    return np.where(*_broadcastable(node, facts))


def _is_broadcast(node: ir.Node, facts: Facts) -> bool:
    """`Where(a == 1, b, a)`. Only of our own nodes is it known that the two sizes broadcast."""
    condition, *choices = operands(node)
    equal = produced_by(condition, "Equal")
    if equal is None or not is_new(node) or not all(map(facts.is_size, choices)):
        return False
    return operand(equal) is choices[1] and facts.number(operand(equal, 1)) == 1


def fill_of(node: ir.Node) -> Array:
    """The element that a ConstantOfShape repeats."""
    tensor = attribute(node, "value")
    if tensor is not None and tensor.size != 1:
        raise UnprovenError(f"{label(node)} has no single fill")
    return np.zeros((), np.float32) if tensor is None else np.asarray(tensor.numpy()).reshape(())


def _reduce_product(node: ir.Node, facts: Facts) -> Array:
    if len(facts.shape(operand(node))) != 1 or attribute(node, "noop_with_empty_axes"):
        raise UnprovenError(f"{label(node)} does not multiply out a vector")
    return object_array([sizes.product(facts.sizes(operand(node)))], ())


def _reduce_maximum(node: ir.Node, facts: Facts) -> Array:
    numbers = facts.integers(operand(node))
    if not numbers or facts.rank(operand(node)) != 1 or attribute(node, "noop_with_empty_axes"):
        raise UnprovenError(f"{label(node)} does not find the largest element of a vector")
    return object_array([max(numbers)], ())


def _one_hot(node: ir.Node, facts: Facts) -> Array:
    """TorchScript builds the counts of `repeat_interleave` with it."""
    indices, (off, on) = facts.integers(operand(node)), facts.sizes(operand(node, 2))
    depth = facts.size(operand(node, 1))
    if (
        attribute(node, "axis", -1) != -1
        or not isinstance(depth, int)
        or min(indices, default=0) < 0
    ):
        raise UnprovenError(f"{label(node)} is not evaluated")
    elements = [on if column == index else off for index in indices for column in range(depth)]
    return object_array(elements, (len(elements),))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"), _unchanged),
    "Abs": _absolute,
    "Add": _on_sizes(operator.add, np.add),
    "And": _on_numbers(np.logical_and),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": lambda node, facts: fill_of(node),
    "Div": _on_sizes(_divide, np.divide),
    "Equal": _on_sizes(_equal, np.equal),
    "Exp": _on_numbers(np.exp),
    "Gather": _gather,
    "Greater": _on_sizes(lambda first, second: _less(second, first), np.greater),
    "Less": _on_sizes(_less, np.less),
    "Max": _on_sizes(functools.partial(sizes.derive, "max"), np.maximum),
    "Min": _on_sizes(functools.partial(sizes.derive, "min"), np.minimum),
    "Mod": _modulo,
    "Mul": _on_sizes(operator.mul, np.multiply),
    "Neg": lambda node, facts: np.asarray(-1 * _unchanged(node, facts)),
    "Not": _on_numbers(np.logical_not),
    "OneHot": _one_hot,
    "Or": _on_numbers(np.logical_or),
    "Pow": _on_numbers(_power),
    "Reciprocal": _on_numbers(np.reciprocal),
    "ReduceMax": _reduce_maximum,
    "ReduceProd": _reduce_product,
    "Shape": _shape,
    "Size": lambda node, facts: object_array([sizes.product(facts.shape(operand(node)))], ()),
    "Slice": _slice,
    "Sqrt": _on_numbers(np.sqrt),
    "Sub": _on_sizes(operator.sub, np.subtract),
    "Transpose": _transpose,
    "Where": _where,
}
