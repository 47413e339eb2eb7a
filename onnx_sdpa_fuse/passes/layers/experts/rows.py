"""Values read as rows of numbers, whatever their rank and their type of float or of index."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.elements import Elements
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges, split_lengths
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    data_sources,
    kind,
    label,
    operand,
    operands,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

_IN_ORDER = operators.RESHAPES | operators.CASTS | {"Identity"}


def spellings(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """Return `value`, and the earlier ones that hold the same numbers in the same order."""

    def earlier(each: ir.Value) -> list[ir.Value]:
        node = each.producer()
        if node is None or not (kind(node) in _IN_ORDER or _moves_nothing(node, facts)):
            return []
        types = {facts.dtype(each), facts.dtype(operand(node))}
        is_alike = len(types) == 1 or types <= PRECISIONS.keys() or types <= set(INDEX_TYPES)
        return [operand(node)] if is_alike else []

    return list(walk([value], earlier))


def _moves_nothing(node: ir.Node, facts: Facts) -> bool:
    if kind(node) not in ("Transpose", "Expand") or not facts.has_shape(node.outputs[0]):
        return False
    view = trace(node.outputs[0], facts, stop=operand(node)).view
    return view.is_plain and view.base is facts.original(operand(node))


def origin(value: ir.Value, facts: Facts) -> ir.Value:
    return facts.original(spellings(value, facts)[-1])


def maker(value: ir.Value, facts: Facts, *kinds: str) -> ir.Node | None:
    """Return the node that computes the numbers of `value`, if it is of one of the `kinds`."""
    return produced_by(origin(value, facts), *kinds)


def uncast(value: ir.Value) -> ir.Value:
    """Return `value` before any Casts. Only small counts and truths are sure to survive those."""
    *_, first = walk([value], lambda each: data_sources(each, _IN_ORDER))
    return first


def paired(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """Return the operands of a node that must join them element by element."""
    if any(facts.shape(each) != facts.shape(node.outputs[0]) for each in operands(node)):
        raise UnprovenError(f"{label(node)} broadcasts")
    return operands(node)


def either_way(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """Return the two operands of `node` in both orders; nothing if there is no node."""
    if node is None:
        return []
    first, second = operands(node)
    return [(first, second), (second, first)]


def without_number(value: ir.Value, operator: str, facts: Facts) -> tuple[ir.Value, float | None]:
    """Read `value` as an earlier one and a number, which `operator` joins."""
    for earlier, other in either_way(maker(value, facts, operator)):
        number = facts.number(other)
        if number is not None and facts.shape(earlier) == facts.shape(origin(value, facts)):
            return earlier, number
    return value, None


def count(value: ir.Value, facts: Facts) -> Size:
    return sizes.product(facts.shape(value))


def is_filled_with(number: float, value: ir.Value, facts: Facts) -> bool:
    return Elements(facts).uniform(value) == number


def reduction_of(scatter: ir.Node) -> str:
    return str(attribute(scatter, "reduction", "none"))


class Column(NamedTuple):
    """The elements of `table` at one index of its last axis."""

    table: View
    at: int


def column_behind(value: ir.Value, facts: Facts) -> Column | None:
    """Read `value` as what a Split, a Slice or a Gather keeps of one index along one axis."""
    value = origin(value, facts)
    node = produced_by(value, *operators.CUTS)
    if node is None or (place := _kept_index(node, value, facts)) is None:
        return None
    axis, index = place
    view = trace(operand(node), facts).view
    others = [each for each in range(len(view.axes)) if each != axis]
    return Column(view.transpose([*others, axis]), index)


def _kept_index(node: ir.Node, kept: ir.Value, facts: Facts) -> tuple[int, int] | None:
    index: Size | None
    if kind(node) == "Gather":
        axis, index = facts.axis(node), _fixed_index(operand(node, 1), facts)
        return None if index is None else (axis, index)
    if kind(node) == "Split":
        axis, index = facts.axis(node), _start_of_part(node, kept, facts)
    elif len(ranges := slice_ranges(node, facts)) == 1:
        ((axis, (index, _, _)),) = ranges.items()
    else:
        return None
    return (axis, index) if isinstance(index, int) and facts.shape(kept)[axis] == 1 else None


def _start_of_part(split: ir.Node, part: ir.Value, facts: Facts) -> Size:
    return sum(split_lengths(split, facts)[: split.outputs.index(part)])


def _fixed_index(indices: ir.Value, facts: Facts) -> int | None:
    """Return the one index that `indices` holds in every run that survives."""
    if count(indices, facts) != 1:
        return None
    if (number := facts.number(indices)) is not None:
        return int(number) if number >= 0 else None
    # A traced loop over the experts in use splits their list, and so runs only if all are in use.
    entry = column_behind(indices, facts) if maker(indices, facts, "Split") else None
    if entry is None or not isinstance(entry.table.base, ir.Value):
        return None
    found, split = produced_by(entry.table.base, "NonZero"), maker(indices, facts, "Split")
    assert split is not None
    is_whole = found and facts.shape(operand(found)) == (sum(split_lengths(split, facts)),)
    return entry.at if is_whole else None


def kept_channels(cut: ir.Node, kept: ir.Value, facts: Facts) -> range:
    """Return the indices along the last axis that a Split or a Slice keeps."""
    start: Size | None
    if kind(cut) == "Split":
        axes, start, step = [facts.axis(cut)], _start_of_part(cut, kept, facts), 1
    else:
        ranges = slice_ranges(cut, facts)
        axes, (start, _, step) = list(ranges), next(iter(ranges.values()), (None, None, 0))
    length, is_last = facts.shape(kept)[-1], axes == [facts.rank(kept) - 1]
    if not (is_last and isinstance(start, int) and isinstance(length, int) and step > 0):
        raise UnprovenError(f"{label(cut)} keeps no fixed channels")
    return range(start, start + length * step, step)
