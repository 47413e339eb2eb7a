"""How a node computes on tensors whose channels are last.

A Transpose after it gives its old result. Those Transposes go once nothing reads them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    inputs_with_role,
    is_used,
    kind,
    operand,
    operands,
    optional_input,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64, stored_array
from onnx_sdpa_fuse.passes.layers.images.resizing import can_resize, resized
from onnx_sdpa_fuse.passes.layers.scales import is_inference, scale_and_offset
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.symbolic.views import View

_FARTHEST_MEAN = 8  # In deviations from 0. It costs a folded batch norm three bits.
# From the node's tensors with their channels last, to its results in that order.
_Emit: TypeAlias = Callable[[Builder, list[ir.Value]], list[ir.Value]]


class Move(NamedTuple):
    tensors: list[ir.Value]
    emit: _Emit


def _again(
    node: ir.Node, builder: Builder, *inputs: ir.Value | None, **changed: int
) -> list[ir.Value]:
    """Return the results of a node like `node`, on other inputs."""
    settings = settings_of(node) | changed
    return list(builder.results(kind(node), *inputs, outputs=len(node.outputs), **settings))


def _order(node: ir.Node, facts: Facts) -> tuple[int, ...]:
    return images.last_order(facts.rank(node.outputs[0]))


def _pointwise(node: ir.Node, facts: Facts) -> Move | None:
    if inputs_with_role(node, "bias"):  # It runs along the last axis.
        return None
    return Move([operand(node)], lambda b, moved: _again(node, b, *moved, *node.inputs[1:]))


def _broadcasting(node: ir.Node, facts: Facts) -> Move | None:
    return Move(operands(node), lambda builder, moved: _again(node, builder, *moved))


def _along_an_axis(node: ir.Node, facts: Facts) -> Move | None:
    """Concat and Split."""
    tensors = inputs_with_role(node, "data")
    axis = _order(node, facts).index(facts.axis(node))
    others = node.inputs[len(tensors) :]
    return Move(tensors, lambda b, moved: _again(node, b, *moved, *others, axis=axis))


def _pad(node: ir.Node, facts: Facts) -> Move | None:
    amounts, order = facts.integers(operand(node, 1)), _order(node, facts)
    if optional_input(node, 3) is not None or len(amounts) != 2 * len(order):
        return None
    pads = tuple(amounts[side + axis] for side in (0, len(order)) for axis in order)
    fill = optional_input(node, 2)
    return Move([operand(node)], lambda b, moved: _again(node, b, *moved, b.shape(pads), fill))


def _slice(node: ir.Node, facts: Facts) -> Move | None:
    axes = tuple(map(_order(node, facts).index, slice_ranges(node, facts)))
    bounds, steps = operands(node)[1:3], optional_input(node, 4)
    dtype = facts.dtype(bounds[0]) or INT64
    return Move(
        [operand(node)],
        lambda b, moved: _again(node, b, *moved, *bounds, b.constant(axes, dtype), steps),
    )


def _batch_norm(node: ir.Node, facts: Facts) -> Move | None:
    dtype = facts.dtype(operand(node)) or FLOAT
    if not is_inference(node, facts) or _loses_digits(node):
        return None

    def emit(builder: Builder, moved: list[ir.Value]) -> list[ir.Value]:
        factor, offset = (builder.cast(each, dtype) for each in scale_and_offset(builder, node))
        return [builder.op("Add", builder.op("Mul", *moved, factor), offset)]

    return Move([operand(node)], emit)


def _loses_digits(norm: ir.Node) -> bool:
    """Whether `x * factor + offset` would cancel or overflow in 16 bits, as on a flat channel."""
    stored = [stored_array(each, READING_LIMIT) for each in operands(norm)[1:]]
    arrays = [each.astype(float) for each in stored if each is not None]
    if len(arrays) < len(stored):
        return True
    gain, _, mean, variance = arrays
    with np.errstate(all="ignore"):
        inverse = (variance + attribute(norm, "epsilon", 1e-5)) ** -0.5
        is_tame = (abs(mean * inverse) <= _FARTHEST_MEAN) & (abs(gain * inverse) < HALF.largest)
    return not is_tame.all()


def _resize(node: ir.Node, facts: Facts) -> Move | None:
    if not can_resize(node, facts):
        return None
    return Move([operand(node)], lambda builder, moved: [resized(builder, node, moved[0], facts)])


_MOVES: dict[str, Callable[[ir.Node, Facts], Move | None]] = {
    **dict.fromkeys(operators.POINTWISE, _pointwise),
    **dict.fromkeys(operators.BROADCASTING, _broadcasting),
    "BatchNormalization": _batch_norm,
    "Concat": _along_an_axis,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _along_an_axis,
}


def move_of(node: ir.Node, facts: Facts, rank: int) -> Move | None:
    """Return None if `node` must keep its order, or if its result has another rank."""
    result = node.outputs[0]
    if kind(node) not in _MOVES or not is_used(result) or not facts.has_shape(result):
        return None
    try:
        move = _MOVES[kind(node)](node, facts) if facts.rank(result) == rank else None
    except UnprovenError:
        return None
    return move if move and all(map(facts.has_shape, move.tensors)) else None


def can_be_read_last(value: ir.Value, facts: Facts) -> bool:
    """Whether an existing tensor holds the elements of `value` with the channels last."""
    return trace(value, facts).view.transpose(images.last_order(facts.rank(value))).is_plain


def emit_moves(moves: dict[ir.Node, Move], facts: Facts, edit: Edit) -> None:
    """`moves` are of one graph, and in its order."""
    last: dict[ir.Value, ir.Value] = {}
    for node, move in moves.items():
        builder, rank = edit.builder(graph_of(node)), facts.rank(node.outputs[0])
        moved = [last.get(each) or _moved(builder, each, rank, facts) for each in move.tensors]
        for old, new in zip(node.outputs, move.emit(builder, moved), strict=True):
            last[old] = new
            edit.replace(old, images.to_first(builder, new, rank))


def _moved(builder: Builder, value: ir.Value, rank: int, facts: Facts) -> ir.Value:
    shape = facts.shape(value)
    view = View.of(value, shape).with_rank(rank).transpose(images.last_order(rank))
    if set(shape) <= {1} and len(shape) < rank:
        return value
    if len(shape) == rank and not view.is_plain:
        return images.to_last(builder, value, rank)
    return builder.view(view)
