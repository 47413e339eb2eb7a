"""The inputs and outputs that hold the keys and values of attention."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import result_values, sources_short_of_attention
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import (
    data_results,
    data_sources,
    input_with_role,
    inputs_with_role,
    kind,
    outputs_with_role,
    produced_by,
    role_of,
)
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Symbol
from onnx_sdpa_fuse.symbolic.views import base_value

_CARRIERS = operators.COPYING | operators.CASTS | {"ScatterND", "TensorScatter"}
_PRESENT_ROLES = {"past_key": "present_key", "past_value": "present_value"}


class Past(NamedTuple):
    """An input to which each run appends, and the output that holds it afterwards."""

    value: ir.Value
    axis: int  # Along which it grows.
    present: ir.Value | None  # None if no output is a mere copy of it.


def keys_and_values(blocks: Sequence[Block], nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """Return the keys and values of attention, and all that they are copies of or copied to."""
    asking, asked = [], []
    for block in blocks:
        asking.append(base_value(block.query.view))
        asked += [base_value(block.key.view), base_value(block.value.view)]
        asked += block.cache.present if block.cache else ()
    for node in nodes:
        if kind(node) in operators.ATTENTIONS and not input_with_role(node, "weights"):
            asking += inputs_with_role(node, "query")
            asked += inputs_with_role(node, "key", "value", *_PRESENT_ROLES)
            asked += outputs_with_role(node, *_PRESENT_ROLES.values())
    leaving = _leaving_branches(nodes)
    sources = set(walk(asked, _sources)) - set(walk(asking, _sources))
    # An input that the layers compute with is no cache, even if attention reads it too.
    computed = sources_short_of_attention(asking, result_values(blocks))
    pasts = {value for node in nodes for value in inputs_with_role(node, *_PRESENT_ROLES)}
    sources -= {value for value in computed if value.is_graph_input() and value not in pasts}
    return set(walk(sources, lambda value: _copies(value, leaving)))


def find_pasts(graph: ir.Graph, nodes: Sequence[ir.Node], facts: Facts) -> list[Past]:
    leaving = _leaving_branches(nodes)

    def following(value: ir.Value) -> list[ir.Value]:
        presents = [
            present
            for node, index in value.uses()
            for present in outputs_with_role(node, _PRESENT_ROLES.get(role_of(node, index), "none"))
        ]
        return [*_copies(value, leaving), *presents]

    pasts = []
    for value in graph.inputs:
        if (axis := _growing_axis(value, facts)) is not None:
            outputs = (each for each in walk([value], following) if each in graph.outputs)
            pasts.append(Past(value, axis, next(outputs, None)))
    return pasts


def _growing_axis(value: ir.Value, facts: Facts) -> int | None:
    """A Concat gives a past away by making its length one that may be 0. A fused node does not."""
    shape = facts.raw(value).shape or ()
    if len(shape) > 2 and any(role_of(*use) in _PRESENT_ROLES for use in value.uses()):
        return len(shape) - 2
    for axis, atom in enumerate(map(sizes.as_atom, shape)):
        if isinstance(atom, Symbol) and atom.lowest == 0:
            return axis
    return None


def _leaving_branches(nodes: Iterable[ir.Node]) -> dict[ir.Value, ir.Value]:
    """Map each result of a branch to the result of its `If`."""
    return {
        inner: outer
        for node in nodes
        if kind(node) == "If"
        for body in queries.subgraphs(node)
        for inner, outer in zip(body.outputs, node.outputs, strict=False)
    }


def _sources(value: ir.Value) -> list[ir.Value]:
    if node := produced_by(value, "If"):
        return [body.outputs[node.outputs.index(value)] for body in queries.subgraphs(node)]
    return data_sources(value, _CARRIERS)


def _copies(value: ir.Value, leaving: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
    return [*data_results(value, _CARRIERS), leaving.get(value, value)]
