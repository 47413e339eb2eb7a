"""A write into a cache of fixed capacity, as one ScatterND on the cache as it lies."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.match.caches import scatter_into_input
from onnx_sdpa_fuse.attention.results import find_results, replacements_for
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
from onnx_sdpa_fuse.rewriting.rules import Match, Site
from onnx_sdpa_fuse.symbolic.views import View


def cache_writes(block: Block, site: Site) -> Iterator[Match]:
    for tensor in (block.key, block.value) if block.has_fixed_cache else ():
        scatter = scatter_into_input(tensor, site.facts)
        if (
            scatter
            and scatter.graph is block.node.graph
            and (match := _write(tensor, scatter, site.facts))
        ):
            yield match


def _write(tensor: Tensor, scatter: ir.Node, facts: Facts) -> Match | None:
    """torch writes `index_copy` as Transpose, ScatterND, Transpose: three copies of the cache."""
    if kind(scatter) != "ScatterND" or attribute(scatter, "reduction", "none") != "none":
        return None
    data, positions, new = operands(scatter)
    transpose = produced_by(data, "Transpose")
    if transpose is None or not all(map(facts.has_shape, (positions, new))):
        return None
    if {facts.rank(data), facts.rank(new)} != {4}:
        return None
    order, count = permutation(transpose, 4), facts.shape(new)[:1]
    inverse = [order.index(axis) for axis in range(4)]
    is_cache = tensor.view == facts.view(scatter.outputs[0]).transpose(inverse)
    if order[0] != 2 or facts.shape(positions) != (*count, 1) or not is_cache:
        return None
    layout = Tensor(View.of(None, tensor.view.shape).transpose(order), tensor.dtype)
    results = find_results(scatter.outputs[0], layout, facts)[::-1]
    views = facts.view(positions).reshape(count), trace(new, facts).view.transpose(inverse)

    def emit(builder: Builder) -> list[ir.Value]:
        written = _written(builder, facts.view(operand(transpose)), *views)
        found = replacements_for(builder, results, written, tensor.dtype)
        return [found[each.value] for each in results]

    values = [each.value for each in results]
    return Match("cache write", "ScatterND", values, emit, values)


def _written(builder: Builder, cache: View, positions: View, new: View) -> View:
    """`new` at `positions` of axis 2. This works in place if input and output share memory."""
    batch, heads, count, _ = new.shape
    parts = []
    for axis, size in enumerate((batch, heads, count)):
        vector = builder.range(size) if axis < 2 else builder.view(positions)
        shape = tuple(size if each == axis else 1 for each in range(4))
        column = View.of(vector, (size,)).reshape(shape).expand((batch, heads, count, 1))
        parts.append(builder.view(column))
    indices = builder.op("Concat", *parts, axis=3)
    value = builder.op("ScatterND", builder.view(cache), indices, builder.view(new))
    return View.of(value, cache.shape)
