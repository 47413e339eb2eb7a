"""Output shapes of fused operators, so that facts survive a rewrite."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import Partial, Rule, convolved, same_shape
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    axis_in,
    input_with_role,
    inputs_with_role,
    label,
    operand,
    optional_input,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size


class _Heads(NamedTuple):
    batch: Size
    heads: Size
    length: Size
    size: Size


def _by_head(node: ir.Node, position: int, count: str, facts: Facts) -> _Heads:
    """An input of [batch, heads, length, size], or of [batch, length, heads * size]."""
    match facts.shape(operand(node, position)), attribute(node, count, 0):
        case (batch, heads, length, size), _:
            return _Heads(batch, heads, length, size)
        case (batch, length, width), heads if heads > 0:
            return _Heads(batch, heads, length, sizes.derive("quotient", width, heads))
    raise UnprovenError(f"the heads of {label(node)} are not laid out in a known way")


def _past_length(node: ir.Node, facts: Facts) -> Size:
    past = input_with_role(node, "past_key")
    return 0 if past is None else facts.shape(past)[axis_in(facts.rank(past), 2, node)]


def _attend(query_count: str, key_count: str) -> Rule:
    def rule(node: ir.Node, facts: Facts) -> list[Partial]:
        query = _by_head(node, 0, query_count, facts)
        key, value = (_by_head(node, position, key_count, facts) for position in (1, 2))
        facts.equalities.equate(key.length, value.length)
        for each in (key, value):
            facts.equalities.equate(query.batch, each.batch)
        total = _past_length(node, facts) + key.length
        output: Partial = (query.batch, query.length, query.heads * value.size)
        if facts.rank(operand(node)) == 4:
            output = query._replace(size=value.size)
        return [output, key._replace(length=total), value._replace(length=total)]

    return rule


def _group_query(node: ir.Node, facts: Facts) -> list[Partial]:
    """The present is as long as the past or as the total length, whichever is longer."""
    query, kv_heads = _by_head(node, 0, "num_heads", facts), attribute(node, "kv_num_heads", 0)
    size = query.size
    if optional_input(node, 1) is None:  # Query, key and value are packed into the first input.
        size = sizes.derive("quotient", query.heads * size, query.heads + 2 * kv_heads)
    for past in inputs_with_role(node, "past_key", "past_value"):
        if facts.dtype(past) == facts.dtype(operand(node)) and facts.rank(past) == 4:
            facts.equalities.equate(facts.shape(past)[3], size)  # Else it packs 4-bit codes.
    total = sizes.derive("max", _past_length(node, facts), facts.size(operand(node, 6)))
    present = (query.batch, kv_heads, total, size)
    return [(query.batch, query.length, query.heads * size), present, present]


def _with_width(node: ir.Node, width: Size, facts: Facts) -> list[Partial]:
    return [(*facts.shape(operand(node))[:-1], width)]


def _columns(node: ir.Node, facts: Facts) -> Size:
    weights = operand(node, 1)
    return facts.shape(weights)[axis_in(facts.rank(weights), -1, node)]


def _projecting_attention(node: ir.Node, facts: Facts) -> list[Partial]:
    widths = attribute(node, "qkv_hidden_sizes")
    width = widths[-1] if widths else sizes.derive("quotient", _columns(node, facts), 3)
    return _with_width(node, width, facts)


def _quantised_projection(node: ir.Node, facts: Facts) -> list[Partial]:
    return _with_width(node, attribute(node, "N") or _columns(node, facts), facts)


def _quantised_lookup(node: ir.Node, facts: Facts) -> list[Partial]:
    """A table of bytes packs several codes into each, along its last axis."""
    *leading, last = facts.shape(operand(node)) or (1,)
    if facts.dtype(operand(node)) == ir.DataType.UINT8:
        last *= 8 // attribute(node, "bits", 4)
    shape = (*leading, last)
    axis = axis_in(len(shape), attribute(node, "gather_axis", 0), node)
    return [shape[:axis] + facts.shape(operand(node, 1)) + shape[axis + 1 :]]


def _embedding_with_norm(node: ir.Node, facts: Facts) -> list[Partial]:
    """The normalised sum, the length of each row, and the sum."""
    rows = facts.shape(operand(node))
    shape = (*rows, *facts.shape(operand(node, 2))[1:])
    return [shape, rows[:1], shape]


def _skip_norm(node: ir.Node, facts: Facts) -> list[Partial]:
    """The normalised sum, two statistics, and the sum."""
    shape = facts.shape(operand(node))
    return [shape, (*shape[:-1], 1), (*shape[:-1], 1), shape]


def _halved(node: ir.Node, facts: Facts) -> list[Partial]:
    *rows, width = facts.shape(operand(node))
    return [(*rows, sizes.derive("quotient", width, 2))]


def _swiglu(node: ir.Node, facts: Facts) -> list[Partial]:
    """A single input holds the gate and the other factor side by side."""
    is_packed = optional_input(node, 1) is None
    return _halved(node, facts) if is_packed else [facts.shape(operand(node))]


def _nhwc_conv(node: ir.Node, facts: Facts) -> list[Partial]:
    def first(shape: Shape) -> Shape:
        return *shape[:1], *shape[-1:], *shape[1:-1]

    image, weights = (first(facts.shape(operand(node, index))) for index in (0, 1))
    batch, channels, *sides = convolved(node, image, weights, facts)
    return [(batch, *sides, channels)]


def _group_router(node: ir.Node, facts: Facts) -> list[Partial]:
    """Each result has a row for each token, and a column for each expert."""
    tokens = sizes.product(facts.shape(operand(node))[:-1])
    return [(tokens, *facts.shape(operand(node, 1)))] * len(node.outputs)


def _causal_conv(node: ir.Node, facts: Facts) -> list[Partial]:
    """The state holds the last tokens of the input, in a layout that may differ from its."""
    is_last, weights = attribute(node, "channels_last", 0), facts.shape(operand(node, 1))
    if facts.rank(operand(node)) != 3 or len(weights) != 3 or attribute(node, "state_window", 0):
        raise UnprovenError(f"{label(node)} does not take rows of tokens with one state each")
    batch, *sides = facts.shape(operand(node))
    channels, length = weights[0], sides[0 if is_last else 1]
    kept = attribute(node, "state_length", 0) or (weights[2] - 1) * attribute(node, "dilation", 1)
    layout = attribute(node, "state_channels_last", -1)
    state_is_last = is_last if layout == -1 else layout
    return [
        (batch, length, channels) if is_last else (batch, channels, length),
        (batch, kept, channels) if state_is_last else (batch, channels, kept),
    ]


def _delta_net(node: ir.Node, facts: Facts) -> list[Partial]:
    """The state is [batch, heads, value size, key size], and float32 whatever the tokens are."""
    past, value = input_with_role(node, "past_state"), input_with_role(node, "value")
    query = facts.shape(operand(node))
    if past is not None:
        state = facts.shape(past)
    elif value is not None and len(query) == 4:
        state = (query[0], *facts.shape(value)[2:], query[3])
    else:
        raise UnprovenError(f"the state of {label(node)} has an unknown shape")
    # Without a value, the first input holds queries, keys and values side by side.
    return [(*query[:-1], *state[1:3]) if value is None else facts.shape(value), state]


RULES: dict[str, Rule] = {
    **dict.fromkeys(operators.SKIP_NORMS, _skip_norm),
    **dict.fromkeys(("RotaryEmbedding", operators.ROTARY, operators.GROUP_NORM), same_shape),
    operators.SKIP_GROUP_NORM: lambda node, facts: [facts.shape(operand(node))] * 2,
    operators.NHWC_CONV: _nhwc_conv,
    operators.BIAS_ADD: same_shape,
    **dict.fromkeys((operators.MOE, operators.QUANTISED_MOE), same_shape),
    operators.GROUP_ROUTER: _group_router,
    operators.THREE_AXIS_ROTARY: same_shape,
    operators.GATED_RMS_NORM: same_shape,
    operators.CAUSAL_CONV: _causal_conv,
    operators.DELTA_NET: _delta_net,
    operators.BIAS_SPLIT_GELU: _halved,
    operators.SWIGLU: _swiglu,
    operators.STANDARD_ATTENTION: _attend("q_num_heads", "kv_num_heads"),
    operators.MULTI_HEAD: _attend("num_heads", "num_heads"),
    operators.GROUP_QUERY: _group_query,
    operators.PROJECTING_ATTENTION: _projecting_attention,
    "com.microsoft.DynamicQuantizeMatMul": _quantised_projection,
    "com.microsoft.MatMulIntegerToFloat": _quantised_projection,
    operators.QUANTISED_MATMUL: _quantised_projection,
    "com.microsoft.EmbedLayerNormalization": _embedding_with_norm,
    operators.QUANTISED_GATHER: _quantised_lookup,
}
