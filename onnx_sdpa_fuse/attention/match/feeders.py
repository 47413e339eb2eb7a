"""What makes a block's query, key and value: linear layers, and perhaps a rotary embedding."""

import contextlib
import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block, HeadNorm, Rotary
from onnx_sdpa_fuse.attention.readers import only_feeds
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import Linear, added_bias, linear_of
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_private,
    operand,
    operands,
    produced_by,
    settings_of,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Part, View, base_value

_BY_TOKEN = (0, 2, 1, 3)


def with_feeders(block: Block, facts: Facts) -> Block:
    with contextlib.suppress(UnprovenError):
        block = dataclasses.replace(block, rotary=_rotary(block, facts))
    return _without_key_bias(_with_projections(block, facts), facts)


def with_head_norms(block: Block, facts: Facts) -> Block:
    """Also look through the RMS norms before the rotation, for an operator that applies them."""
    # A factor on the query is applied before the operator, where a norm would undo it.
    if block.rotary is None or block.query_scales or not block.precision.is_narrow:
        return block
    try:
        views, norms = zip(*(_head_norm(v, block, facts) for v in block.unrotated[:2]), strict=True)
    except UnprovenError:
        return block
    rotary = dataclasses.replace(block.rotary, query=views[0], key=views[1], norms=norms)
    return _with_projections(dataclasses.replace(block, rotary=rotary), facts)


def _with_projections(block: Block, facts: Facts) -> Block:
    with contextlib.suppress(UnprovenError):
        block = dataclasses.replace(block, projections=_projections(block, facts))
    return dataclasses.replace(block, joined_qkv=_joined_qkv(block, facts))


def _head_norm(view: View, block: Block, facts: Facts) -> tuple[View, HeadNorm]:
    """Return `view` as it is before its norm, and that norm."""
    node = produced_by(view.base, *operators.RMS_NORMS) if isinstance(view.base, ir.Value) else None
    if node is None or view.base is not node.outputs[0] or not only_feeds(node.outputs[0], block):
        raise UnprovenError("no norm of its own comes before the rotation")
    source, gain = operands(node)
    rows, epsilon = facts.view(source), attribute(node, "epsilon", 1e-5)
    is_by_head = facts.axis(node, -1) == len(rows.axes) - 1 and view.axes[3] == rows.axes[-1]
    is_vector = gain in facts.constants and facts.shape(gain) == (block.head_size,)
    is_typed = {facts.dtype(source), facts.dtype(gain)} == {block.dtype}
    if not (is_by_head and is_vector and is_typed and epsilon > 0):
        raise UnprovenError("the operator has no such norm")
    return view.apply(trace(source, facts, cuts="useful").view), HeadNorm(gain, epsilon)


def _rotary(block: Block, facts: Facts) -> Rotary:
    nodes, sources = [], []
    for view in (block.query.view, block.key.view):
        node = produced_by(base_value(view), operators.ROTARY)
        batch, heads, length, size = view.shape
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
    return settings_of(rotation) | {"num_heads": 0}, *map(facts.original, operands(rotation)[1:])


def projection_behind(view: View, facts: Facts) -> Linear:
    """The layer whose result is `view`, of [batch, heads, length, size], token by token."""
    batch, heads, length, size = view.shape
    layer = linear_of(view.transpose(_BY_TOKEN), facts)
    if layer.width != heads * size:
        raise UnprovenError("the layer has another width")
    return layer.on_rows((batch, length))


def _projections(block: Block, facts: Facts) -> tuple[Linear, ...]:
    layers = tuple(projection_behind(view, facts) for view in block.unrotated)
    types = {facts.dtype(layer.values[-1]) for layer in layers}
    if len({layer.source for layer in layers}) > 1 or types != {block.dtype}:
        raise UnprovenError("the layers read different tensors")
    if not all(only_feeds(layer.values[-1], block) for layer in layers):
        raise UnprovenError("the original layers would run as well")
    return layers


def _joined_qkv(block: Block, facts: Facts) -> View | None:
    """The tensor whose rows are each token's query, key and value."""
    start, parts = 0, list[View]()
    for view in block.unrotated:
        rows = view.transpose(_BY_TOKEN)
        if (
            rows.is_plain
            and isinstance(rows.base, ir.Value)
            and produced_by(rows.base, *operators.CUTS)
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


def _without_key_bias(block: Block, facts: Facts) -> Block:
    """Drop a key's bias: it adds one number to all the scores of a row, which Softmax ignores."""
    view = block.key.view
    is_seen = block.cache or block.has_fixed_cache or block.sink or block.cap is not None
    if is_seen or block.twins or not isinstance(view.base, ir.Value):
        return block
    biased = added_bias(view.base, facts)
    if biased is None or not only_feeds(view.base, block):
        return block
    (width,) = biased.bias.shape
    if any(sizes.divide_exactly(each.stride, width) is None for each in view.axes[2]):
        return block  # The channels of the layer are not those of the key.
    block = block.with_view("key", dataclasses.replace(view, base=facts.original(biased.before)))
    return dataclasses.replace(block, bypassed=(*block.bypassed, biased.after))
