"""Layout operators as operations on views, and operands followed back through them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import cut_start
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    axis_in,
    kind,
    operand,
    optional_input,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.operators import CUTS, REARRANGING
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Copy, Factor, View

MOST_STEPS = 256


def is_inference_dropout(node: ir.Node, facts: Facts) -> bool:
    training = optional_input(node, 2)
    return kind(node) == "Dropout" and (training is None or facts.number(training) == 0)


def rearranged(view: View, node: ir.Node, facts: Facts) -> View | None:
    """`view` after one of `REARRANGING`, or None if that takes a copy or an unproven size."""
    if kind(node) == "Transpose":
        return view.transpose(permutation(node, len(view.axes)))
    shape = facts.shape(node.outputs[0])
    if sizes.product(shape) != sizes.product(view.shape):
        return None
    result = view.reshape(shape)
    return result if result.base == view.base else None


@dataclass(frozen=True)
class Traced:
    """An operand as `factor` times a view of an earlier value, and the values in between."""

    view: View
    dtype: ir.DataType
    factor: float
    passed: tuple[ir.Value, ...]  # From the view's base to the operand.


def trace(
    value: ir.Value,
    facts: Facts,
    *,
    scales: bool = False,
    casts: bool = False,
    cuts: Literal["none", "useful", "all"] = "none",
    stop: ir.Value | None = None,
) -> Traced:
    """Follow `value` back through layout operators, at most to `stop`.

    As asked, also through constant scalings, casts up from 16 bits, and cuts of a packed tensor.
    A cut is useful if looking through it saves a Transpose.
    """
    chain = [value]
    while len(chain) < MOST_STEPS and chain[-1] is not stop:
        if (source := _source(chain[-1], facts, scales, casts)) is None:
            break
        chain.append(source)
    chain.reverse()
    start, view, factor = 0, facts.view(chain[0]), 1.0
    for position, current in enumerate(chain[1:], 1):
        node = current.producer()
        assert node is not None
        stops = kind(node) in CUTS and (cuts == "none" or (cuts == "useful" and view.is_plain))
        following = None if stops else _step(view, node, current, facts)
        if following is None or isinstance(following.base, Copy):
            start, view, factor = position, facts.view(current), 1.0
        else:
            view, factor = following, factor * _factor(node, chain[position - 1], facts)
    dtype = facts.dtype(chain[start]) or facts.dtype(value)
    if dtype is None:
        raise UnprovenError(f"the type of '{value.name}' is unknown")
    return Traced(view, dtype, factor, tuple(chain[start:]))


def _source(value: ir.Value, facts: Facts, scales: bool, casts: bool) -> ir.Value | None:
    node = value.producer()
    if node is None or not node.inputs or (value is not node.outputs[0] and kind(node) != "Split"):
        return None
    source, name = operand(node), kind(node)
    if name in ("Cast", "CastLike"):
        before, after = facts.dtype(source), facts.dtype(value)
        widens = after == ir.DataType.FLOAT and before in NARROW_TYPES
        passes = before == after or (casts and widens)
    elif name in ("Mul", "Div"):
        if name == "Mul" and facts.number(operand(node, 1)) is None:
            source = operand(node, 1)
        factor = _factor(node, source, facts)
        passes = scales and 0 < abs(factor) < float("inf")
    else:
        passes = name in (*REARRANGING, "Expand", "Tile", *CUTS)
        passes = passes or is_inference_dropout(node, facts)
    return source if passes and facts.has_shape(source) else None


def _factor(node: ir.Node, source: ir.Value, facts: Facts) -> float:
    """The constant by which `node` multiplies `source`; 0 if that is not a constant."""
    if kind(node) not in ("Mul", "Div"):
        return 1.0
    number = facts.number(operand(node, 1 if operand(node) is source else 0))
    return 0.0 if not number else number if kind(node) == "Mul" else 1 / number


def _step(view: View, node: ir.Node, output: ir.Value, facts: Facts) -> View | None:
    try:
        if kind(node) in REARRANGING:
            return rearranged(view, node, facts)
        if kind(node) == "Tile":
            return _tiled(view, tuple(facts.sizes(operand(node, 1))))
        if kind(node) in CUTS:
            return _cut(view, node, output, facts)
        return view.expand(facts.shape(output))
    except UnprovenError:
        return None


def _tiled(view: View, counts: Shape) -> View | None:
    if len(counts) != len(view.axes):
        return None
    pairs = zip(counts, view.axes, strict=True)
    return view.with_axes(
        axis if count == 1 else (Factor(count, 0), *axis) for count, axis in pairs
    )


def _cut(view: View, node: ir.Node, output: ir.Value, facts: Facts) -> View | None:
    length: Size
    if kind(node) == "Gather":
        axis, picked = facts.axis(node), facts.size(operand(node, 1))
        start, length = picked + (view.shape[axis] if sizes.at_most(picked, -1) else 0), 1
    elif found := cut_start(output, facts):
        axis, start = found
        length = facts.shape(output)[axis]
    else:
        return None
    if start == 0 and length == view.shape[axis]:
        return view.reshape(facts.shape(output))
    if not (isinstance(start, int) and isinstance(length, int)):
        return None
    part = view.cut(axis, start, start + length)
    return part and part.reshape(facts.shape(output))


class Reduction(NamedTuple):
    node: ir.Node
    axes: tuple[int, ...]  # In order, and counted from the front.


def reduction_behind(value: ir.Value, facts: Facts) -> Reduction:
    """The reduction that gives `value`, laid out to broadcast back along the axes it reduced."""
    view = trace(value, facts).view
    node = (
        produced_by(view.base, *operators.REDUCTIONS) if isinstance(view.base, ir.Value) else None
    )
    if node is None or not facts.axes(node):
        raise UnprovenError(f"'{value.name}' is no reduction along given axes")
    shape = facts.shape(operand(node))
    axes = sorted({axis_in(len(shape), axis, node) for axis in facts.axes(node) or ()})
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if view.expand(shape).axes != View.of(None, kept).expand(shape).axes:
        raise UnprovenError(f"'{value.name}' does not broadcast back along the reduced axes")
    return Reduction(node, tuple(axes))
