"""The inputs of a proven rule, followed back through layouts, norms and gates."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import Traced, trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.passes.layers.formulas import Formula, expansions, mean
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.constants import Constants
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.proof import DeltaRule
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.region import pad_behind
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View, merged

# From here on, softplus(x) is x to the last digit of float32.
_LINEAR_SOFTPLUS = 15


class Operand(NamedTuple):
    view: View  # [batch, length, heads, channels]
    dtype: ir.DataType


@dataclass(frozen=True)
class Normed:
    """`factor * x`, or `factor * x / sqrt(sum(x * x) + epsilon)` within each head."""

    x: Operand
    factor: float
    epsilon: float | None


@dataclass(frozen=True)
class Softplus:
    """`-exp(log_rate) * softplus(x + bias)`"""

    x: Operand
    log_rate: Array  # [heads]
    bias: Array  # [heads, channels]


def behind(value: ir.Value, facts: Facts, *, scales: bool = False) -> Traced:
    """Follow `value` back through layouts and casts, as far as the last cut that drops anything."""
    whole = trace(value, facts, scales=scales, casts=True, cuts="all")

    def drops(each: ir.Value) -> bool:
        cut = produced_by(each, *operators.CUTS)
        before = cut and sizes.product(facts.shape(operand(cut)))
        return cut is not None and before != sizes.product(facts.shape(each))

    stop = next(filter(drops, reversed(whole.passed[1:])), None)
    return trace(value, facts, scales=scales, casts=True, cuts="all", stop=stop) if stop else whole


def lanes_first(rule: DeltaRule, value: ir.Value, rank: int) -> list[int]:
    """Return the order of the axes of `value` that puts its batch and its heads first."""
    return [*rule.lanes[value], *(axis for axis in range(rank) if axis not in rule.lanes[value])]


def by_token(
    rule: DeltaRule, value: ir.Value, channels: int, facts: Facts, *, scales: bool = False
) -> tuple[Operand, float]:
    """Return an input without its padding, as a view of an earlier value, and a factor on that."""
    padded = pad_behind(value, facts) if rule.padding else None
    unpadded, factor = (operand(padded[0]), padded[1]) if padded else (value, 1.0)
    if factor != 1 and not scales:
        raise UnprovenError(f"'{value.name}' is scaled after it is padded")
    traced = behind(unpadded, facts, scales=scales)
    view = traced.view.transpose(lanes_first(rule, value, len(traced.view.axes)))
    view = view.reshape((rule.batch, rule.heads, rule.length, channels)).transpose((0, 2, 1, 3))
    return Operand(view, traced.dtype), factor * traced.factor


def normed(rule: DeltaRule, value: ir.Value, facts: Facts) -> Normed:
    """Return a query or a key, with each head that is repeated taken once."""
    (view, dtype), factor = by_token(rule, value, rule.sizes.key, facts, scales=True)
    view = _without_repeats(view)
    for source, gain, epsilon in _l2_norms(view, facts):
        inner = behind(source, facts)
        raw = _without_repeats(view.apply(inner.view))
        return Normed(Operand(raw, inner.dtype), factor * gain, epsilon)
    return Normed(Operand(view, dtype), factor, None)


def _without_repeats(view: View) -> View:
    batch, length, heads, channels = view.axes
    heads = merged(heads)
    return (
        view.with_axes((batch, length, heads[:-1], channels))
        if heads and heads[-1].stride == 0
        else view
    )


def _is_whole(view: View) -> bool:
    """Whether `view` shows each element of a value once, so that it fits others of that shape."""
    return isinstance(view.base, ir.Value) and all(each.stride != 0 for each in view.factors)


def _l2_norms(view: View, facts: Facts) -> Iterator[tuple[ir.Value, float, float]]:
    """Yield x, gain and epsilon, if `view` shows `gain * x / sqrt(sum(x * x) + epsilon)`."""
    if not (isinstance(view.base, ir.Value) and _is_whole(view) and view.base_shape):
        return
    size, last = view.base_shape[-1], len(view.base_shape) - 1
    if not isinstance(size, int) or merged(view.axes[-1]) != ((size, 1),):
        return
    for found in expansions(view.base, ("ReduceSum", "ReduceMean"), facts):
        squares = mean(found.x * found.x)
        for root in found.formula.calls("Rsqrt") if found.axes == (last,) else ():
            gain = found.formula.split(root, found.source)[0].constant
            weight, added = root.argument.split(*squares.atoms)[0].constant, root.argument.constant
            is_norm = found.formula == found.x * Formula.of(root) * gain
            is_norm = is_norm and root.argument == squares * weight + Formula.of(added)
            if is_norm and gain and weight > 0 and added >= 0:
                yield found.source, gain * math.sqrt(size / weight), added * size / weight


def before_sigmoid(beta: Operand, facts: Facts) -> Operand | None:
    view = beta.view
    node = produced_by(view.base, "Sigmoid") if isinstance(view.base, ir.Value) else None
    if node is None or not _is_whole(view):
        return None
    inner = behind(operand(node), facts)
    return Operand(view.apply(inner.view), inner.dtype)


def before_softplus(decay: Operand, facts: Facts) -> Softplus | None:
    """Return the parts of `rate * softplus(x + bias)`, if each head has one negative rate."""
    view = decay.view
    scaled = _with_constant(view, "Mul", facts)
    if scaled is None or (argument := _softplus_argument(scaled[0], facts)) is None:
        return None
    rates = scaled[1]
    if not (np.isfinite(rates) & (rates < 0) & (rates == rates[:, :1])).all():
        return None
    inner = behind(argument, facts)
    x, bias = _with_constant(view.apply(inner.view), "Add", facts) or (argument, rates * 0)
    inner = behind(x, facts)
    return Softplus(
        Operand(inner.view.reshape(view.shape), inner.dtype), np.log(-rates[:, 0]), bias
    )


def _with_constant(view: View, operator: str, facts: Facts) -> tuple[ir.Value, Array] | None:
    """Return the operands of the node behind `view`, if one is a constant of [heads, channels]."""
    node = produced_by(view.base, operator) if isinstance(view.base, ir.Value) else None
    if node is None or not view.is_plain:
        return None
    constant, other = sorted(operands(node), key=lambda each: each not in facts.constants)
    shape, wanted = view.base_shape, view.shape[2:]
    tails = (shape[at:] for at in range(len(shape) + 1))
    tail = next((each for each in tails if sizes.product(each) == sizes.product(wanted)), None)
    if constant not in facts.constants or facts.shape(other) != shape or tail is None:
        return None
    with contextlib.suppress(UnprovenError):  # Then the gate is computed before the operator.
        array = Constants(facts).whole(constant).astype(np.float32)
        leading = array.shape[: max(array.ndim - len(tail), 0)]
        if math.prod(leading) == 1:
            array = array.reshape(array.shape[len(leading) :])
            return other, np.broadcast_to(array, _static(tail)).reshape(_static(wanted))
    return None


def _static(shape: Shape) -> list[int]:
    return [each for each in shape if isinstance(each, int)]


def _softplus_argument(value: ir.Value, facts: Facts) -> ir.Value | None:
    """Return x, if `value` is softplus(x). torch takes x itself where that is large."""
    if where := produced_by(value, "Where"):
        condition, large, small = operands(where)
        test = produced_by(condition, "Greater")
        if test is None or operand(test) is not large or facts.shape(value) != facts.shape(large):
            return None
        is_safe = (facts.number(operand(test, 1)) or 0) >= _LINEAR_SOFTPLUS
        return large if is_safe and _softplus_argument(small, facts) is large else None
    if node := produced_by(value, "Softplus"):
        return operand(node)
    logarithm = produced_by(value, "Log")
    addition = logarithm and produced_by(operand(logarithm), "Add")
    if addition is None:
        return None
    one, power = sorted(operands(addition), key=lambda each: facts.number(each) is None)
    node = produced_by(power, "Exp")
    is_softplus = facts.number(one) == 1 and facts.shape(power) == facts.shape(value)
    return operand(node) if node and is_softplus else None
