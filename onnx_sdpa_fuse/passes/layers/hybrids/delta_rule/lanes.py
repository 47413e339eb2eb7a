"""Where the batch and the heads lie in each value of a region.

If every node keeps them apart and treats them alike, then what holds for one head of one row holds
for all of them, in a batch of any size.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import AxisMap, axis_map
from onnx_sdpa_fuse.facts.contraction import contraction
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import axis_in, kind, label, operand, role_of
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.constants import Constants
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.grids import columns_of
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.region import LARGEST_TENSOR
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size


class Lane(NamedTuple):
    """The batch or the heads, as one factor of an axis."""

    size: Size
    axis: int
    step: Size = 1  # The product of the axis's factors after it.


class Layout(NamedTuple):
    lanes: tuple[Lane, ...]
    shape: tuple[int, ...]  # Of one head of one row.


def layouts_of(
    nodes: Sequence[ir.Node],
    given: Mapping[ir.Value, tuple[Lane, ...]],
    constants: Constants,
    facts: Facts,
) -> dict[ir.Value, Layout]:
    """Follow the lanes of the inputs through `nodes`. Raises if any node mixes along one."""
    layouts = {value: _layout(value, lanes, facts) for value, lanes in given.items()}
    for node in nodes:
        found = {
            tuple(_moved(lane, node, index, constants, facts) for lane in layouts[value].lanes)
            for index, value in enumerate(node.inputs)
            if value in layouts and role_of(node, index) != "type"
        }
        if len(found) != 1:
            raise UnprovenError(f"{label(node)} does not pair each head with its own")
        (lanes,) = found
        layouts |= {result: _layout(result, lanes, facts) for result in node.outputs}
    return layouts


def _layout(value: ir.Value, lanes: tuple[Lane, ...], facts: Facts) -> Layout:
    shape = []
    for axis, size in enumerate(facts.shape(value)):
        left = sizes.divide_exactly(size, sizes.product(e.size for e in lanes if e.axis == axis))
        if not isinstance(left, int) or left < 1:
            raise UnprovenError(f"'{value.name}' has a size that varies, besides its batch")
        shape.append(left)
    if math.prod(shape) > LARGEST_TENSOR:
        raise UnprovenError(f"'{value.name}' is too large for a proof")
    return Layout(lanes, tuple(shape))


def _moved(lane: Lane, node: ir.Node, index: int, constants: Constants, facts: Facts) -> Lane:
    before, after = facts.shape(operand(node, index)), facts.shape(node.outputs[0])
    if kind(node) in operators.RESHAPES:
        if moved := _reshaped(lane, before, after):
            return moved
    else:
        axis = _surviving_axes(node, index, constants, facts).get(lane.axis)
        if axis is not None and after[axis] == before[lane.axis]:
            return lane._replace(axis=axis)
    raise UnprovenError(f"{label(node)} mixes heads, or the rows of a batch")


def _reshaped(lane: Lane, before: Shape, after: Shape) -> Lane | None:
    if sizes.product(before) != sizes.product(after):
        return None
    stride = lane.step * sizes.product(before[lane.axis + 1 :])
    for axis, size in enumerate(after):
        step = sizes.divide_exactly(stride, sizes.product(after[axis + 1 :]))
        if step is not None and sizes.divide_exactly(size, step * lane.size) is not None:
            return Lane(lane.size, axis, step)
    return None


def _surviving_axes(node: ir.Node, index: int, constants: Constants, facts: Facts) -> AxisMap:
    shape = facts.shape(operand(node, index))
    axes = range(len(shape))
    match kind(node):
        case "MatMul" | "Einsum":
            product = contraction(node, facts)
            names = enumerate(product.labels[index])
            return {axis: product.result.index(e) for axis, e in names if e in product.result}
        case "CumSum":
            summed = axis_in(len(shape), facts.integers(operand(node, 1))[0], node)
            return {axis: axis for axis in axes if axis != summed}
        case "Trilu":
            return {axis: axis for axis in axes[:-2]}
        case "ScatterND":
            kept = _scattered_axes(node, constants, facts)
            return kept if role_of(node, index) == "updates" else {e: e for e in kept.values()}
        case "Slice":  # Exporters may spell out the end of an axis that they keep whole.
            ranges = slice_ranges(node, facts)
            return {e: e for e in axes if ranges.get(e) in (None, (0, shape[e], 1))}
    return axis_map(node, index, facts)


def _scattered_axes(node: ir.Node, constants: Constants, facts: Facts) -> AxisMap:
    """Map the axes of the updates that no index reaches, or that one counts through."""
    data, updates = facts.shape(operand(node)), facts.shape(operand(node, 2))
    columns = columns_of(node, constants, facts)
    kept = {axis + len(updates) - len(data): axis for axis in range(len(columns), len(data))}
    for axis, (_, along) in enumerate(columns):
        if along is not None and updates[along] == data[axis]:
            kept[along] = axis
    return kept
