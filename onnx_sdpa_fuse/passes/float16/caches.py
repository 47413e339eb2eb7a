"""The inputs and outputs that are the keys or values of attention."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries, traits
from onnx_sdpa_fuse.graph.queries import kind, operand, optional_input
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.symbolic.views import base_value

# For fused nodes: the inputs that are keys and values, new or past. Their further outputs are too.
_KEYS_AND_VALUES = {
    traits.STANDARD_ATTENTION: (1, 2, 4, 5),
    traits.MULTI_HEAD: (1, 2, 6, 7),
    traits.GROUP_QUERY: (1, 2, 3, 4),
}
_CARRIERS = traits.COPYING | traits.CASTS | {"ScatterND", "TensorScatter"}


def cache_values(blocks: Iterable[Block], nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The keys and values of attention, and all that they are mere copies of or copied to."""
    askers, keys = [], []
    for block in blocks:
        askers.append(base_value(block.query.view))
        keys += [base_value(block.key.view), base_value(block.value.view)]
        keys += block.cache.present if block.cache else ()
    for node in nodes:
        if positions := _KEYS_AND_VALUES.get(kind(node)):
            askers.append(operand(node))
            keys += [
                *filter(None, (optional_input(node, at) for at in positions)),
                *node.outputs[1:3],
            ]
    leaving = {
        inner: outer
        for node in nodes
        for body in (queries.subgraphs(node) if kind(node) == "If" else ())
        for inner, outer in zip(body.outputs, node.outputs, strict=False)
    }
    sources = _closure(keys, _sources) - _closure(askers, _sources)
    return _closure(sources, lambda value: [*_copies(value), leaving.get(value, value)])


def _closure(
    values: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]
) -> set[ir.Value]:
    found = set(values)
    pending = list(found)
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _carried(node: ir.Node) -> Sequence[ir.Value | None]:
    return node.inputs[: None if kind(node) == "Concat" else 1] if kind(node) in _CARRIERS else ()


def _sources(value: ir.Value) -> Iterable[ir.Value]:
    node = value.producer()
    if node is not None and kind(node) == "If":
        return [body.outputs[node.outputs.index(value)] for body in queries.subgraphs(node)]
    return filter(None, _carried(node) if node else ())


def _copies(value: ir.Value) -> Iterator[ir.Value]:
    for node in value.consumers():
        yield from node.outputs if value in _carried(node) else ()
