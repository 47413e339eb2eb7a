"""A cache of fixed capacity that each run writes into."""

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    kind,
    operand,
    operands,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.passes.attention.block import OPERANDS, Block, Feeder, OperandName, Result
from onnx_sdpa_fuse.passes.attention.results import find_results, replacements_for
from onnx_sdpa_fuse.symbolic.views import View

_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


@dataclass(frozen=True, eq=False)
class CacheWrite(Feeder):
    """`new` written at `positions` of axis 2 of a [batch, heads, capacity, size] cache."""

    title = "cache write"
    operator = "ScatterND"

    node: ir.Node
    bypassed: tuple[ir.Value, ...]
    role: OperandName
    cache: View
    positions: View
    new: View
    dtype: ir.DataType
    results: tuple[Result, ...]  # As views of the written cache.

    def _written(self, builder: Builder) -> View:
        """One ScatterND on the cache as it lies, which works in place if input and output share."""
        batch, heads, count, _ = self.new.shape
        parts = []
        for axis, size in enumerate((batch, heads, count)):
            vector = builder.range(size) if axis < 2 else builder.view(self.positions)
            shape = tuple(size if each == axis else 1 for each in range(4))
            column = View.of(vector, (size,)).reshape(shape).expand((batch, heads, count, 1))
            parts.append(builder.view(column))
        indices = builder.op("Concat", *parts, axis=3)
        value = builder.op("ScatterND", builder.view(self.cache), indices, builder.view(self.new))
        return View.of(value, self.cache.shape)

    def emit(self, builder: Builder, block: Block) -> Block:
        return block.with_view(self.role, self._written(builder.shared))

    def replacements(self, builder: Builder) -> dict[ir.Value, ir.Value]:
        return replacements_for(builder, self.results, self._written(builder), self.dtype)


def with_fixed_cache(block: Block, facts: Facts) -> Block:
    """`block`, marked if its key and value are such caches, and with the writes to simplify."""
    scatters = {role: _scatter_into_input(block.operand(role), facts) for role in OPERANDS[1:]}
    if None in scatters.values():
        return block
    writes = (_write(role, node, block, facts) for role, node in scatters.items() if node)
    feeders = (*block.feeders, *filter(None, writes))
    return dataclasses.replace(block, has_fixed_cache=True, feeders=feeders)


def _scatter_into_input(tensor: Tensor, facts: Facts) -> ir.Node | None:
    base = tensor.view.base
    node = produced_by(base, *_SCATTERS) if isinstance(base, ir.Value) else None
    source = trace(operands(node)[0], facts).view.base if node else None
    is_input = isinstance(source, ir.Value) and source.producer() is None
    return node if is_input and source not in facts.fixed else None


def _write(role: OperandName, scatter: ir.Node, block: Block, facts: Facts) -> CacheWrite | None:
    """torch writes `index_copy` as Transpose, ScatterND, Transpose: three copies of the cache."""
    if kind(scatter) != "ScatterND" or attribute(scatter, "reduction", "none") != "none":
        return None
    tensor, (data, positions, new) = block.operand(role), operands(scatter)
    transpose = produced_by(data, "Transpose")
    if transpose is None or scatter.graph is not block.anchor.graph:
        return None
    if not all(map(facts.has_shape, (positions, new))) or {facts.rank(data), facts.rank(new)} != {
        4
    }:
        return None
    order, count = permutation(transpose, 4), facts.shape(new)[:1]
    inverse = [order.index(axis) for axis in range(4)]
    is_cache = tensor.view == facts.view(scatter.outputs[0]).transpose(inverse)
    if order[0] != 2 or facts.shape(positions) != (*count, 1) or not is_cache:
        return None
    written = Tensor(View.of(None, tensor.view.shape).transpose(order), tensor.dtype)
    results = find_results(scatter.outputs[0], written, facts)
    return CacheWrite(
        scatter,
        tuple(result.value for result in results),
        role,
        facts.view(operand(transpose)),
        facts.view(positions).reshape(count),
        trace(new, facts).view.transpose(inverse),
        tensor.dtype,
        results,
    )
