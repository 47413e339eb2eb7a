"""What makes a block's query, key and value: linear layers, and perhaps a rotary embedding."""

import contextlib
import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import Linear, linear_of, vector_of
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_private,
    kind,
    operand,
    operands,
    produced_by,
    readers,
)
from onnx_sdpa_fuse.passes.attention.block import Block, Rotary
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Part, View, base_value

_BY_TOKEN = (0, 2, 1, 3)
_ON_THE_WAY = traits.REARRANGING | traits.CUTS | {traits.ROTARY}


def with_supplies(block: Block, facts: Facts) -> Block:
    with contextlib.suppress(UnprovenError):
        block = dataclasses.replace(block, rotary=_rotary(block, facts))
    with contextlib.suppress(UnprovenError):
        block = dataclasses.replace(block, layers=_layers(block, facts))
    return _without_key_bias(dataclasses.replace(block, packed=_packed(block, facts)), facts)


def _rotary(block: Block, facts: Facts) -> Rotary:
    nodes, sources = [], []
    for view in (block.query.view, block.key.view):
        node, (batch, heads, length, size) = (
            produced_by(base_value(view), traits.ROTARY),
            view.shape,
        )
        if node is None or view != View.by_head(node.outputs[0], view.shape):
            raise UnprovenError("no rotary embedding comes just before it")
        if attribute(node, "num_heads") != heads or not is_private(node.outputs[0]):
            raise UnprovenError("the rotation has other heads, or other readers")
        rows = trace(operand(node), facts, cuts="useful").view
        sources.append(rows.reshape((batch, length, heads, size)).transpose(_BY_TOKEN))
        nodes.append(node)
    if _settings(nodes[0], facts) != _settings(nodes[1], facts):
        raise UnprovenError("query and key are rotated differently")
    positions, *tables = map(facts.view, operands(nodes[0])[1:])
    turned = attribute(nodes[0], "rotary_embedding_dim") or block.head_size
    if len(positions.axes) != 2 or {each.shape[1:] for each in tables} != {
        (sizes.derive("quotient", turned, 2),)
    }:
        raise UnprovenError("the positions or tables are not given in full")
    return Rotary(nodes[0], operand(nodes[0], 1), sources[0], sources[1], tuple(tables))


def _settings(rotation: ir.Node, facts: Facts) -> tuple[object, ...]:
    attributes = {name: each.value for name, each in rotation.attributes.items()}
    return attributes | {"num_heads": 0}, *map(facts.original, operands(rotation)[1:])


def layer_behind(view: View, facts: Facts) -> Linear:
    """The layer whose result is `view`, of [batch, heads, length, size], token by token."""
    batch, heads, length, size = view.shape
    layer = linear_of(view.transpose(_BY_TOKEN), facts)
    if layer.width != heads * size:
        raise UnprovenError("the layer has another width")
    return layer.on_rows((batch, length))


def _layers(block: Block, facts: Facts) -> tuple[Linear, ...]:
    layers = tuple(layer_behind(view, facts) for view in block.unrotated)
    types = {facts.dtype(layer.values[-1]) for layer in layers}
    if len({layer.source for layer in layers}) > 1 or types != {block.dtype}:
        raise UnprovenError("the layers read different tensors")
    if not all(only_feeds(layer.values[-1], block) for layer in layers):
        raise UnprovenError("the original layers would run as well")
    return layers


def _packed(block: Block, facts: Facts) -> View | None:
    """The tensor whose rows are each token's query, key and value."""
    start, parts = 0, list[View]()
    for view in block.unrotated:
        rows = view.transpose(_BY_TOKEN)
        if (
            rows.is_plain
            and isinstance(rows.base, ir.Value)
            and produced_by(rows.base, *traits.CUTS)
        ):
            rows = trace(rows.base, facts, cuts="all").view
        part = rows.base
        if not (rows.is_plain and isinstance(part, Part)) or part.start != start:
            return None
        if part.stop - part.start != view.shape[1] * view.shape[3]:
            return None
        start, parts = part.stop, [*parts, part.view]
    is_whole = len(set(parts)) == 1 and parts[0].shape[-1] == start
    is_typed = facts.dtype(base_value(parts[0])) == block.dtype
    return parts[0].reshape((block.batch, block.queries, start)) if is_whole and is_typed else None


def only_feeds(value: ir.Value, block: Block) -> bool:
    """Whether nothing but `block` needs `value`, or what is made from it on the way there."""
    ends = {
        block.anchor,
        *block.path,
        *(each.producer() for each in (block.cache.present if block.cache else ())),
    }
    pending = [value]
    for each in pending:
        nodes = [node for node in readers(each) if node not in ends]
        is_passed = all(
            kind(node) in _ON_THE_WAY or node.outputs[0] in block.bypassed for node in nodes
        )
        if each.is_graph_output() or not is_passed:
            return False
        pending += [output for node in nodes for output in node.outputs]
    return True


def _without_key_bias(block: Block, facts: Facts) -> Block:
    """A key's bias adds the same number to all the scores of a row, which the Softmax ignores."""
    view = block.key.view
    addition = produced_by(view.base, "Add") if isinstance(view.base, ir.Value) else None
    is_seen = block.cache or block.has_fixed_cache or block.sink or block.cap is not None
    if addition is None or is_seen or not only_feeds(addition.outputs[0], block):
        return block
    product, bias = sorted(operands(addition), key=facts.fixed.__contains__)
    try:
        (width,) = vector_of(bias, (1, *view.base_shape)[-1], facts).shape
    except UnprovenError:
        return block
    is_by_channel = all(
        sizes.divide_exactly(each.stride, width) is not None for each in view.axes[2]
    )
    if not is_by_channel or facts.shape(product) != view.base_shape:
        return block
    block = block.with_view("key", dataclasses.replace(view, base=facts.original(product)))
    return dataclasses.replace(block, bypassed=(*block.bypassed, addition.outputs[0]))
