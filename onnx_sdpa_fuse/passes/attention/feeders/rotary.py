"""The rotary embedding `x * cos + rotate_half(x) * sin` on a query or key."""

import contextlib
import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import MOST_STEPS, trace
from onnx_sdpa_fuse.facts.shape_rules import Range, slice_ranges, split_lengths
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.idioms import Bindings, Drawing, Idiom
from onnx_sdpa_fuse.graph.queries import (
    MICROSOFT,
    kind,
    operand,
    operands,
    produced_by,
    readers,
)
from onnx_sdpa_fuse.passes.attention.block import OPERANDS, Block, Feeder, OperandName
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View


@Idiom
def _rotation(
    op: Drawing, x: Drawing, cos: Drawing, sin: Drawing, low: Drawing, high: Drawing
) -> Drawing:
    return x * cos + op.Concat(op.Neg(high), low, _outputs=["swapped"]) * sin


@dataclass(frozen=True, eq=False)
class Rotation(Feeder):
    title = "rotary embedding"
    operator = traits.ROTARY

    node: ir.Node
    bypassed: tuple[ir.Value, ...]
    role: OperandName
    source: View  # [batch, length, heads, size]
    tables: tuple[View, ...]  # Cosine and sine as [batch, length, size], with two equal halves.

    def emit(self, builder: Builder, block: Block) -> Block:
        """The operator looks positions up in tables, so give it each token's own row."""
        shared, (batch, length, heads, size) = builder.shared, self.source.shape
        is_shared = not any(table.varies_along(0) for table in self.tables)
        tables = []
        for table in self.tables:
            rows = table.axes[1] if is_shared else table.axes[0] + table.axes[1]
            whole = shared.view(table.with_axes((rows, table.axes[2])))
            tables.append(shared.slice(whole, 1, 0, sizes.derive("quotient", size, 2)))
        if is_shared:
            positions = builder.shape((0,))
        else:
            positions = shared.op(
                "Reshape", shared.range(batch * length), shared.shape((batch, length))
            )
        value = builder.rows(self.source.transpose((0, 2, 1, 3)))
        rotated = builder.op(
            "RotaryEmbedding", value, positions, *tables, domain=MICROSOFT, num_heads=heads
        )
        return block.with_view(self.role, View.by_head(rotated, (batch, heads, length, size)))


def with_rotary(block: Block, model: ir.Model, facts: Facts) -> Block:
    found = []
    for role in OPERANDS[:2]:
        with contextlib.suppress(UnprovenError):
            found.append(_rotation_of(block.operand(role).view, role, model, facts))
    return dataclasses.replace(block, feeders=(*block.feeders, *found))


def _rotation_of(view: View, role: OperandName, model: ir.Model, facts: Facts) -> Rotation:
    total, size = view.base, view.shape[3]
    node = produced_by(total, "Add") if isinstance(total, ir.Value) else None
    is_whole = all(factor.stride != 0 for factor in view.factors) and view.axes[3] == ((size, 1),)
    if node is None or not is_whole or size != view.base_shape[-1] or not isinstance(size, int):
        raise UnprovenError("no sum of two products comes before it")
    if node.outputs[0].is_graph_output() or len(readers(node.outputs[0])) > 1:
        raise UnprovenError("the original rotation would run as well")
    matches = _rotation.matches(model, node.outputs[0])
    parts = next((each for each in matches if _is_rotation(each, size, facts)), None)
    if parts is None:
        raise UnprovenError("it is no rotation by tables with equal halves")
    traced = trace(parts["x"], facts, cuts="useful")
    source, *tables = (
        view.apply(each.expand(view.base_shape)).transpose((0, 2, 1, 3))
        for each in (traced.view, facts.view(parts["cos"]), facts.view(parts["sin"]))
    )
    if any(table.varies_along(2) for table in tables):
        raise UnprovenError("its angles differ from head to head")
    tables = [table.with_axes(table.axes[:2] + table.axes[3:]) for table in tables]
    return Rotation(node, traced.passed, role, source, tuple(tables))


def _is_rotation(parts: Bindings, size: int, facts: Facts) -> bool:
    halves = [_range_in(parts[half], parts["x"], facts) for half in ("low", "high")]
    return (
        bool(_joined_halves(parts["swapped"], facts))
        and size % 2 == 0
        and halves == [Range(0, size // 2, 1), Range(size // 2, size // 2, 1)]
        and all(_has_equal_halves(parts[table], size, facts) for table in ("cos", "sin"))
    )


def _joined_halves(value: ir.Value, facts: Facts) -> list[ir.Value]:
    node = produced_by(value, "Concat")
    is_last = node is not None and facts.axis(node) == facts.rank(value) - 1
    return operands(node) if node and is_last and len(node.inputs) == 2 else []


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
