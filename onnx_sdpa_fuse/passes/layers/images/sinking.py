"""Carry the channels-last order through the nodes between one convolution and the next.

A node that reads a tensor which is stored with its channels last computes in that order too, and
a Transpose after it gives its old result. Those Transposes go once nothing reads them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    inputs_with_role,
    is_used,
    kind,
    operand,
    operands,
    optional_input,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_array
from onnx_sdpa_fuse.passes.layers.images.resizing import can_resize, resized
from onnx_sdpa_fuse.passes.layers.scales import is_inference, scale_and_offset
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.symbolic.views import View

_RANK = 4
_FARTHEST_MEAN = 8  # In deviations from 0. It costs a folded batch norm three bits.
_LAST = images.last_order(_RANK)
# From the node's tensors with their channels last, to its results in that order.
_Emit: TypeAlias = Callable[[Builder, list[ir.Value]], list[ir.Value]]


class _Move(NamedTuple):
    tensors: list[ir.Value]
    emit: _Emit


def _again(
    node: ir.Node, builder: Builder, *inputs: ir.Value | None, **changed: int
) -> list[ir.Value]:
    """Return the results of a node like `node`, on other inputs."""
    settings = settings_of(node) | changed
    return list(builder.results(kind(node), *inputs, outputs=len(node.outputs), **settings))


def _pointwise(node: ir.Node, facts: Facts) -> _Move | None:
    if inputs_with_role(node, "bias"):  # It runs along the last axis.
        return None
    return _Move([operand(node)], lambda b, moved: _again(node, b, *moved, *node.inputs[1:]))


def _broadcasting(node: ir.Node, facts: Facts) -> _Move | None:
    return _Move(operands(node), lambda builder, moved: _again(node, builder, *moved))


def _along_an_axis(node: ir.Node, facts: Facts) -> _Move | None:
    """Concat and Split."""
    tensors = inputs_with_role(node, "data")
    axis = _LAST.index(facts.axis(node))
    others = node.inputs[len(tensors) :]
    return _Move(tensors, lambda b, moved: _again(node, b, *moved, *others, axis=axis))


def _pad(node: ir.Node, facts: Facts) -> _Move | None:
    amounts = facts.integers(operand(node, 1))
    if optional_input(node, 3) is not None or len(amounts) != 2 * _RANK:
        return None
    pads = (*(amounts[axis] for axis in _LAST), *(amounts[_RANK + axis] for axis in _LAST))
    fill = optional_input(node, 2)
    return _Move([operand(node)], lambda b, moved: _again(node, b, *moved, b.shape(pads), fill))


def _batch_norm(node: ir.Node, facts: Facts) -> _Move | None:
    dtype = facts.dtype(operand(node)) or FLOAT
    if not is_inference(node, facts) or _loses_digits(node):
        return None

    def emit(builder: Builder, moved: list[ir.Value]) -> list[ir.Value]:
        factor, offset = (builder.cast(each, dtype) for each in scale_and_offset(builder, node))
        return [builder.op("Add", builder.op("Mul", *moved, factor), offset)]

    return _Move([operand(node)], emit)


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


def _resize(node: ir.Node, facts: Facts) -> _Move | None:
    if not can_resize(node, facts):
        return None
    return _Move([operand(node)], lambda builder, moved: [resized(builder, node, moved[0], facts)])


_MOVES: dict[str, Callable[[ir.Node, Facts], _Move | None]] = {
    **dict.fromkeys(operators.POINTWISE, _pointwise),
    **dict.fromkeys(operators.BROADCASTING, _broadcasting),
    "BatchNormalization": _batch_norm,
    "Concat": _along_an_axis,
    "Pad": _pad,
    "Resize": _resize,
    "Split": _along_an_axis,
}


def sink_transposes(analyses: Analyses) -> Proposal:
    moves = {graph: _moves_in(graph, facts) for graph, facts in analyses.facts.items()}

    def emit(edit: Edit) -> None:
        for graph, found in moves.items():
            _emit(found, analyses.facts[graph], edit, edit.builder(graph))

    return Proposal(emit=emit if any(moves.values()) else None)


def _moves_in(graph: ir.Graph, facts: Facts) -> dict[ir.Node, _Move]:
    moves: dict[ir.Node, _Move] = {}

    @functools.cache
    def is_stored_last(value: ir.Value) -> bool:
        if value.producer() in moves:
            return True
        view = trace(value, facts).view
        is_moved = view.transpose(_LAST).is_plain
        return is_moved and not view.is_plain and value not in facts.constants

    for node in filter(facts.is_live, graph):
        if kind(node) not in _MOVES or not is_used(node.outputs[0]):
            continue
        try:
            move = _MOVES[kind(node)](node, facts) if facts.rank(node.outputs[0]) == _RANK else None
            whole = [each for each in (move.tensors if move else ()) if facts.rank(each) == _RANK]
            if move and any(map(is_stored_last, whole)):
                moves[node] = move
        except UnprovenError:  # The node keeps its order.
            continue
    return moves


def _emit(moves: dict[ir.Node, _Move], facts: Facts, edit: Edit, builder: Builder) -> None:
    last: dict[ir.Value, ir.Value] = {}
    for node, move in moves.items():
        moved = [last.get(each) or _moved(builder, each, facts) for each in move.tensors]
        for old, new in zip(node.outputs, move.emit(builder, moved), strict=True):
            last[old] = new
            edit.replace(old, images.to_first(builder, new))


def _moved(builder: Builder, value: ir.Value, facts: Facts) -> ir.Value:
    shape = facts.shape(value)
    view = View.of(value, shape).with_rank(_RANK).transpose(_LAST)
    if set(shape) <= {1} and len(shape) < _RANK:
        return value
    if len(shape) == _RANK and not view.is_plain:
        return images.to_last(builder, value)
    return builder.view(view)
