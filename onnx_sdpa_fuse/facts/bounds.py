"""How long the vectors can be that a linear layer makes of a norm's result, for any input."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import reduction_behind, trace
from onnx_sdpa_fuse.facts.linear import Linear, vector_of
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    inputs_with_role,
    kind,
    operand,
    operands,
    optional_input,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import Array, stored_array
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import Part, View

_MOST_STEPS = 16  # Of gains and shifts after a norm.


class _Normed(NamedTuple):
    """Each row is `gain * n + shift`, where the mean square of `n` is at most 1."""

    gain: Array
    shift: Array


def longest_heads(layer: Linear, heads: Size, facts: Facts) -> Array:
    """Return a bound on the length of each head of the result. Raises `UnprovenError`."""
    assert isinstance(heads, int)
    source = layer.source
    is_whole = source.is_plain and source.shape[-1:] == source.base_shape[-1:]
    if layer.encoding or not is_whole or not isinstance(source.base, ir.Value):
        raise UnprovenError("the layer is quantised, or reads parts of rows")
    gain, shift = _normed(source.base, facts)
    weights = _elements(layer.weights)
    centre = shift @ weights + (_elements(layer.bias) if layer.bias else 0)
    by_head = (gain[:, None] * weights).reshape(len(gain), heads, -1).transpose(1, 0, 2)
    stretch = np.linalg.eigvalsh(by_head.transpose(0, 2, 1) @ by_head)[:, -1]
    offsets = np.sqrt(np.square(centre).reshape(heads, -1).sum(1))
    return np.array(np.sqrt(len(gain) * abs(stretch)) + offsets)


def _normed(value: ir.Value, facts: Facts, steps: int = 0) -> _Normed:
    traced = trace(value, facts).view
    is_same = traced.is_plain and traced.base_shape[-1:] == traced.shape[-1:]
    value = traced.base if is_same and isinstance(traced.base, ir.Value) else value
    node, (*_, width) = value.producer(), facts.shape(value)
    if node is None or value is not node.outputs[0] or not isinstance(width, int):
        raise UnprovenError("no norm comes before the layer")

    def vector(stored: ir.Value) -> Array:
        if (number := facts.number(stored)) is not None:
            return np.full(width, float(number))
        return _elements(vector_of(stored, width, facts))

    if kind(node) in operators.NORMS | operators.SKIP_NORMS:
        if attribute(node, "axis", -1) not in (-1, facts.rank(value) - 1):
            raise UnprovenError("the norm is over more than one token")
        (gain,) = inputs_with_role(node, "gain")
        shift = optional_input(node, node.inputs.index(gain) + 1)
        if "Simplified" in kind(node):  # Its bias comes before the norm.
            shift = None
        return _Normed(vector(gain), vector(shift) if shift else np.zeros(width))
    if kind(node) == "Div" and _is_root_of_mean_square(operand(node), operand(node, 1), facts):
        return _Normed(np.ones(width), np.zeros(width))
    if kind(node) not in ("Add", "Mul") or steps > _MOST_STEPS:
        raise UnprovenError("no norm comes before the layer")
    earlier, stored = sorted(operands(node), key=facts.constants.__contains__)
    numbers = vector(stored)
    if facts.shape(earlier) != facts.shape(value):
        raise UnprovenError("the norm is broadcast")
    before = _normed(earlier, facts, steps + 1)
    if kind(node) == "Add":
        return _Normed(before.gain, before.shift + numbers)
    return _Normed(before.gain * numbers, before.shift * numbers)


def _is_root_of_mean_square(rows: ir.Value, divisor: ir.Value, facts: Facts) -> bool:
    """Whether `divisor` is `sqrt(mean(rows ** 2) + epsilon)`."""
    root = produced_by(divisor, "Sqrt")
    total = produced_by(operand(root), "Add") if root else None
    if total is None or not (facts.number(operand(total, 1)) or 0) > 0:
        return False
    mean, axes = reduction_behind(operand(total), facts)
    square = produced_by(operand(mean), "Pow", "Mul")
    if square is None or kind(mean) != "ReduceMean" or axes != (facts.rank(rows) - 1,):
        return False
    base, other = operands(square)
    return base is rows and (other is rows if kind(square) == "Mul" else facts.number(other) == 2)


def _elements(view: View) -> Array:
    """Return a view of a stored tensor in float64."""
    base = None
    if isinstance(view.base, Part):
        base = _elements(view.base.view)[..., view.base.start : view.base.stop]
    elif isinstance(view.base, ir.Value):
        base = stored_array(view.base, READING_LIMIT)
    if base is None or not np.isfinite(flat := base.astype(float).ravel()).all():
        raise UnprovenError("its weights are not at hand")
    counts, strides = np.array(view.factors, int).reshape(-1, 2).T
    moved = np.lib.stride_tricks.as_strided(flat, counts, strides * flat.itemsize)
    return moved.reshape(np.array(view.shape, int))
