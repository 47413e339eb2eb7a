"""One slice of a tensor whose slices along an axis are proven equal, computed without the others.

A model with three-axis rotary that is given plain positions copies them three times, and computes
its angles from each copy.
"""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import axis_map
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, label, operand, operands, settings_of
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View

Emit: TypeAlias = Callable[[Builder], ir.Value]
_BY_SLICE = operators.POINTWISE | operators.BROADCASTING
_BY_SLICE |= {"Transpose", "MatMul", "Gather", "Concat"}
_MOST_VALUES = 64


def one_slice(value: ir.Value, axis: int, facts: Facts) -> Emit:
    """Return what builds `value` with size 1 on `axis`. Raises unless it repeats along that."""
    return _Slicer(facts).sliced(value, axis)


def _narrow(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


class _Slicer:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._visits = facts, 0

    def sliced(self, value: ir.Value, axis: int) -> Emit:
        view, node = trace(value, self._facts).view, value.producer()
        if not view.varies_along(axis):
            return lambda builder: builder.view(view.narrowed([axis]))
        self._visits += 1
        if node is None or self._visits > _MOST_VALUES:
            raise UnprovenError(f"'{value.name}' may differ along its axis {axis}")
        if self._picks_copies(node, axis):
            return self.sliced(operand(node), axis)
        if kind(node) in (*operators.RESHAPES, "Expand"):
            return self._laid_out(node, axis)
        if kind(node) in _BY_SLICE and not node.domain:
            return self._computed(node, axis)
        raise UnprovenError(f"{label(node)} may tell the slices apart")

    def _picks_copies(self, node: ir.Node, axis: int) -> bool:
        """Whether each slice of the result is one of the slices of the first input."""
        facts = self._facts
        if kind(node) == "Concat" and facts.axis(node) == axis:
            return len(set(map(facts.original, operands(node)))) == 1
        return kind(node) == "Slice" and list(slice_ranges(node, facts)) == [axis]

    def _laid_out(self, node: ir.Node, axis: int) -> Emit:
        old, new = (self._facts.view(each) for each in (operand(node), node.outputs[0]))
        is_expanded = kind(node) == "Expand"
        if is_expanded and axis + len(old.axes) >= len(new.axes):
            before = axis + len(old.axes) - len(new.axes)
        elif not is_expanded and new.axes[axis] in old.axes:
            before = old.axes.index(new.axes[axis])
        else:
            raise UnprovenError(f"{label(node)} regroups the slices")
        source, shape = self.sliced(operand(node), before), _narrow(new.shape, axis)

        def emit(builder: Builder) -> ir.Value:
            view = View.of(source(builder), _narrow(old.shape, before))
            return builder.view(view.expand(shape) if is_expanded else view.reshape(shape))

        return emit

    def _computed(self, node: ir.Node, axis: int) -> Emit:
        sliced = {
            index: self.sliced(operand(node, index), before)
            for index, value in enumerate(node.inputs)
            for before, after in (axis_map(node, index, self._facts) if value else {}).items()
            if after == axis
        }
        if not sliced:
            raise UnprovenError(f"{label(node)} makes the slices")

        def emit(builder: Builder) -> ir.Value:
            inputs = (
                sliced[at](builder) if at in sliced else e for at, e in enumerate(node.inputs)
            )
            return builder.op(node.op_type, *inputs, **settings_of(node))

        return emit
