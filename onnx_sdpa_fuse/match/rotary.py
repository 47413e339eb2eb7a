"""The rotary embedding `x * cos + rotate_half(x) * sin` on a query or key."""

import dataclasses
import itertools

import onnx_ir as ir

from ..block import Block, Tensor
from ..facts.shape_rules import Range, slice_ranges, split_lengths
from ..facts.store import RULE_FAILURES, Facts, UnknownError
from ..graphs import attribute, kind, operand, operands, produced_by, readers
from ..views import Rotated, View
from .layouts import MOST_STEPS, trace


def with_rotary(block: Block, facts: Facts) -> Block:
    """`block` with its query and key taken from before their rotation, where that is possible."""
    for role in ("query", "key"):
        tensor: Tensor = getattr(block, role)
        try:
            view, passed = _unrotated(tensor.view, facts)
        except RULE_FAILURES:
            continue
        changes = {role: Tensor(view, tensor.dtype), "bypassed": block.bypassed + passed}
        block = dataclasses.replace(block, **changes)  # type: ignore[arg-type]
    return block


def _unrotated(view: View, facts: Facts) -> tuple[View, tuple[ir.Value, ...]]:
    total, size = view.base, view.shape[3]
    node = produced_by(total, "Add") if isinstance(total, ir.Value) else None
    is_whole = all(factor.stride != 0 for factor in view.factors) and view.axes[3] == ((size, 1),)
    if node is None or not is_whole or size != view.base_shape[-1] or not isinstance(size, int):
        raise UnknownError
    if node.outputs[0].is_graph_output() or len(readers(node.outputs[0])) > 1:
        raise UnknownError  # The original rotation would run as well.
    source, cos, sin = _parts(node, size, facts)
    traced = trace(source, facts, cuts="useful")
    plain, *tables = (
        view.apply(each.expand(view.base_shape)).transpose((0, 2, 1, 3))
        for each in (traced.view, facts.view(cos), facts.view(sin))
    )
    if any(table.varies_along(2) for table in tables):
        raise UnknownError
    rotated = Rotated(
        plain, *(table.with_axes(table.axes[:2] + table.axes[3:]) for table in tables)
    )
    return View.by_head(rotated, view.shape), traced.passed


def _parts(total: ir.Node, size: int, facts: Facts) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The rotated tensor, and its cosine and sine tables."""
    products = [produced_by(value, "Mul") for value in operands(total)]
    factors = [operands(node) for node in products if node is not None]
    for straight, crossed in itertools.permutations(factors, 2):
        for (source, cos), (swapped, sin) in itertools.product(
            *map(itertools.permutations, (straight, crossed))
        ):
            if _swaps_halves(swapped, source, size, facts) and all(
                _has_equal_halves(table, size, facts) for table in (cos, sin)
            ):
                return source, cos, sin
    raise UnknownError


def _joined_halves(value: ir.Value, facts: Facts) -> list[ir.Value]:
    node = produced_by(value, "Concat")
    is_last = node is not None and attribute(node, "axis") in (-1, len(facts.shape(value)) - 1)
    return operands(node) if node and is_last and len(node.inputs) == 2 else []


def _swaps_halves(swapped: ir.Value, source: ir.Value, size: int, facts: Facts) -> bool:
    halves = _joined_halves(swapped, facts)
    negation = produced_by(halves[0], "Neg") if halves else None
    if negation is None or size % 2:
        return False
    found = [_range_in(half, source, facts) for half in (halves[1], operand(negation))]
    return found == [Range(0, size // 2, 1), Range(size // 2, size // 2, 1)]


def _range_in(part: ir.Value, source: ir.Value, facts: Facts) -> Range | None:
    """Which range of the last axis of `source` is `part`."""
    node, shape = produced_by(part, "Slice", "Split"), facts.shape(source)
    if node is None or operand(node) is not source or facts.shape(part)[:-1] != shape[:-1]:
        return None
    if kind(node) == "Slice":
        ranges = slice_ranges(node, facts)
        return ranges.get(len(shape) - 1) if all(r.step == 1 for r in ranges.values()) else None
    lengths, position = split_lengths(node, facts), node.outputs.index(part)
    return Range(sum(lengths[:position]), facts.shape(part)[-1], 1)


def _has_equal_halves(table: ir.Value, size: int, facts: Facts) -> bool:
    """Follow the table back, through steps that treat its last axis alike, to `Concat(f, f)`."""
    for _ in range(MOST_STEPS):
        node = table.producer()
        if node is None or facts.shape(table)[-1:] != (size,):
            return False
        if halves := _joined_halves(table, facts):
            return facts.original(halves[0]) is facts.original(halves[1])
        is_uniform = kind(node) in (
            "Cos",
            "Sin",
            "Cast",
            "Identity",
            "Unsqueeze",
            "Reshape",
            "Expand",
        )
        if not (is_uniform or (kind(node) == "Mul" and facts.number(operand(node, 1)) is not None)):
            return False
        table = operand(node)
    return False
