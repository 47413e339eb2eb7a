"""A cache of fixed capacity that each run writes into."""

import dataclasses

import onnx_ir as ir

from ..block import Block, Result, Tensor
from ..facts.shape_rules import permutation
from ..facts.store import Facts
from ..graphs import attribute, operands, produced_by
from ..views import View, Written
from .layouts import trace
from .results import find_results

_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


def with_fixed_cache(block: Block, facts: Facts) -> Block:
    """`block`, marked if its key and value are such caches, and with their writes simplified."""
    scatters = [_scatter_into_input(tensor, facts) for tensor in (block.key, block.value)]
    if scatters[0] is None or scatters[1] is None:
        return block
    key, key_results = _without_transposes(block.key, scatters[0], block, facts)
    value, value_results = _without_transposes(block.value, scatters[1], block, facts)
    rewritten = key_results + value_results
    return dataclasses.replace(
        block,
        key=key,
        value=value,
        has_fixed_cache=True,
        rewritten=rewritten,
        bypassed=block.bypassed + tuple(result.value for result in rewritten),
    )


def _scatter_into_input(tensor: Tensor, facts: Facts) -> ir.Node | None:
    base = tensor.view.base
    node = produced_by(base, *_SCATTERS) if isinstance(base, ir.Value) else None
    source = trace(operands(node)[0], facts).view.base if node else None
    is_input = isinstance(source, ir.Value) and source.producer() is None
    return node if is_input and source not in facts.fixed else None


def _without_transposes(
    tensor: Tensor, scatter: ir.Node, block: Block, facts: Facts
) -> tuple[Tensor, tuple[Result, ...]]:
    """torch writes `index_copy` as Transpose, ScatterND, Transpose: three copies of the cache."""
    data, positions, new = [*operands(scatter), None][:3]
    transpose = produced_by(data, "Transpose") if data else None
    order = permutation(transpose, 4) if transpose else []
    is_plain = scatter.op_type == "ScatterND" and attribute(scatter, "reduction", "none") == "none"
    if not (transpose and positions and new and is_plain and len(order) == 4 and order[0] == 2):
        return tensor, ()
    if scatter.graph is not block.anchor.graph or not all(map(facts.has_shape, (positions, new))):
        return tensor, ()
    inverse = [order.index(axis) for axis in range(4)]
    count = facts.shape(new)[:1]
    if facts.shape(positions) != (*count, 1) or tensor.view != facts.view(
        scatter.outputs[0]
    ).transpose(inverse):
        return tensor, ()
    written = Written(
        facts.view(operands(transpose)[0]),
        facts.view(positions).reshape(count),
        trace(new, facts).view.transpose(inverse),
    )
    view = View.of(written, tensor.view.shape)
    results = find_results(scatter.outputs[0], Tensor(view.transpose(order), tensor.dtype), facts)
    return Tensor(view, tensor.dtype), results
