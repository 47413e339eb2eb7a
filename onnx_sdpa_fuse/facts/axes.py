"""Which axes of an input survive a node, and where they go.

An axis survives if the node keeps the elements along it apart: index i of the result is computed
from index i of the input, and from no other. A reshape has no such map, as it regroups axes.
"""

from collections.abc import Callable, Container
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import is_inference_dropout
from onnx_sdpa_fuse.facts.shape_rules import ENDLESS, slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    axis_in,
    kind,
    label,
    operand,
    operands,
    permutation,
    record_of,
    role_of,
)
from onnx_sdpa_fuse.operators.records import Axes
from onnx_sdpa_fuse.symbolic import sizes

AxisMap: TypeAlias = dict[int, int]  # From an axis of the input to one of the result.


def axis_map(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    """Return the surviving axes of one input. Raises `UnprovenError` if that is not known."""
    rule, role = record_of(node).axes, role_of(node, index)
    if rule is Axes.UNKNOWN or (kind(node) == "Dropout" and not is_inference_dropout(node, facts)):
        raise UnprovenError(f"{label(node)} may mix elements along any axis")
    if role in ("size", "setting", "type"):
        return {}
    return _RULES[rule](node, index, facts)


def broadcasts(node: ir.Node) -> bool:
    """Whether an input's axis of size 1 stands for every index of the result's axis."""
    rules = (Axes.BROADCAST, Axes.ALL, Axes.MATRIX_PRODUCT, Axes.BEFORE_AXIS)
    return record_of(node).axes in rules


def _aligned(node: ir.Node, index: int, facts: Facts, without: Container[int] = ()) -> AxisMap:
    """Pair the axes from the last one on, as broadcasting does."""
    rank = facts.rank(operand(node, index))
    shift = facts.rank(node.outputs[0]) - rank
    return {axis: axis + shift for axis in range(rank) if axis not in without}


def _all_but_last(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    if role_of(node, index) != "data":
        return {}
    if (rank := facts.rank(operand(node, index))) > facts.rank(node.outputs[0]):
        raise UnprovenError(f"{label(node)} merges axes")
    return _aligned(node, index, facts, [rank - 1])


def _all_but_axis(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    if kind(node) in operators.SOFTMAXES and facts.opset < 13:
        return _aligned(node, index, facts, range(facts.axis(node, 1), facts.rank(operand(node))))
    return _aligned(node, index, facts, [facts.axis(node, record_of(node).default_axis)])


def _before_axis(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    if role_of(node, index) != "data":  # A gain or a bias broadcasts.
        return _aligned(node, index, facts)
    first = facts.axis(node, record_of(node).default_axis)
    return {axis: axis for axis in range(first)}


def _permuted(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    order = permutation(node, facts.rank(operand(node)))
    return {axis: after for after, axis in enumerate(order)}


def reduced_axes(node: ir.Node, facts: Facts) -> list[int]:
    """Return the axes that a reduction or an ArgMax takes away, counted from the front."""
    rank = facts.rank(operand(node))
    if kind(node) not in operators.REDUCTIONS:
        return [facts.axis(node)]
    axes = facts.axes(node)
    if not axes and attribute(node, "noop_with_empty_axes", 0):
        return []
    return sorted({axis_in(rank, axis, node) for axis in axes or range(rank)})


def _not_reduced(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    reduced = reduced_axes(node, facts)
    left = [axis for axis in range(facts.rank(operand(node))) if axis not in reduced]
    if attribute(node, "keepdims", 1):
        return {axis: axis for axis in left}
    return {axis: after for after, axis in enumerate(left)}


def _not_sliced(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    """An axis that is named survives only as `0:`, which holds whatever its length becomes."""
    starts, stops = facts.sizes(operand(node, 1)), facts.sizes(operand(node, 2))
    ranges = zip(slice_ranges(node, facts).items(), starts, stops, strict=True)
    sliced = [
        axis
        for (axis, kept), start, stop in ranges
        if (start, kept.step) != (0, 1) or not sizes.at_most(ENDLESS, stop)
    ]
    return _aligned(node, index, facts, sliced)


def _not_tiled(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    counts = facts.sizes(operand(node, 1))
    return _aligned(node, index, facts, [axis for axis, count in enumerate(counts) if count != 1])


def _not_padded(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    rank, pads = facts.rank(operand(node)), facts.sizes(operand(node, 1))
    axes = [axis_in(rank, axis, node) for axis in facts.axes(node, index=3) or range(rank)]
    amounts = zip(axes, pads, pads[len(axes) :], strict=False)
    return _aligned(node, index, facts, [axis for axis, front, back in amounts if front or back])


def _beside_new_axis(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    if index > 0:
        return {}
    rank = facts.rank(operand(node))
    new = axis_in(rank + 1, attribute(node, "axis", -1), node)
    return {axis: axis if axis < new else axis + 1 for axis in range(rank)}


def _gathered(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    role, rank = role_of(node, index), facts.rank(operand(node))
    axis = axis_in(rank, attribute(node, "axis", attribute(node, "gather_axis", 0)), node)
    index_rank = facts.rank(operand(node, 1))
    if role == "indices":
        return {each: axis + each for each in range(index_rank)}
    if role != "data":
        return {}
    before = {each: each for each in range(axis)}
    return before | {each: each + index_rank - 1 for each in range(axis + 1, rank)}


def _gathered_nd(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    *leading, depth = facts.shape(operand(node, 1)) or (None,)
    if not isinstance(depth, int):
        raise UnprovenError(f"the indices of {label(node)} have an unknown depth")
    if role_of(node, index) == "indices":
        return {axis: axis for axis in range(len(leading))}
    batch_axes = attribute(node, "batch_dims", 0)
    whole = _aligned(node, index, facts, range(batch_axes + depth))
    return {axis: axis for axis in range(batch_axes)} | whole


def _matrix_product(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    """Rows survive from the first factor, columns from the second, and leading axes from both."""
    is_transposed = any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB"))
    if is_transposed or min(facts.rank(operand(node, each)) for each in (0, 1)) < 2:
        raise UnprovenError(f"{label(node)} is no plain product of rows and a matrix")
    rank = facts.rank(operand(node, index))
    match role_of(node, index):
        case "data":
            return _aligned(node, index, facts, [rank - 1])
        case "weights":
            mixed = [rank - 2, rank - 1] if attribute(node, "transB") else [rank - 2]
            return _aligned(node, index, facts, mixed)
    return _aligned(node, index, facts)


def _quantised(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    if not all(each in facts.constants for each in operands(node)[1:]):
        raise UnprovenError(f"{label(node)} has scales that only the run knows")
    if role_of(node, index) != "data":
        return {}
    scales = facts.shape(operand(node, 1))
    if len(scales) > 1:  # Blocks have scales along every axis.
        return {}
    return _aligned(node, index, facts, [] if sizes.product(scales) == 1 else [facts.axis(node, 1)])


def _by_position(node: ir.Node, index: int, facts: Facts) -> AxisMap:
    if [facts.rank(each) for each in operands(node)] != [3, 2, 2, 2]:
        raise UnprovenError(f"{label(node)} does not take rows of tokens, each with its position")
    return {} if role_of(node, index) in ("cos", "sin") else {0: 0, 1: 1}


_RULES: dict[Axes, Callable[[ir.Node, int, Facts], AxisMap]] = {
    Axes.BROADCAST: _aligned,
    Axes.ALL: _aligned,
    Axes.ALL_BUT_LAST: _all_but_last,
    Axes.ALL_BUT_AXIS: _all_but_axis,
    Axes.BEFORE_AXIS: _before_axis,
    Axes.PERMUTED: _permuted,
    Axes.NOT_REDUCED: _not_reduced,
    Axes.NOT_SLICED: _not_sliced,
    Axes.NOT_TILED: _not_tiled,
    Axes.NOT_PADDED: _not_padded,
    Axes.BESIDE_NEW_AXIS: _beside_new_axis,
    Axes.GATHERED: _gathered,
    Axes.GATHERED_ND: _gathered_nd,
    Axes.MATRIX_PRODUCT: _matrix_product,
    Axes.QUANTISED: _quantised,
    Axes.BY_POSITION: _by_position,
}
