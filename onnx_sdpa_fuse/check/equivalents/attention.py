"""Attention on real tokens only, and with the norms and the rotation inside."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    input_with_role,
    inputs_with_role,
    kind,
    operand,
    operands,
    produced_by,
    record_of,
    role_of,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64
from onnx_sdpa_fuse.interface.buffers import replays_its_past
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

_HIDDEN = -1e30
_RMS_NORM = "SimplifiedLayerNormalization"  # onnxruntime has it at any opset.


def with_feeders_outside(builder: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """The CPU's GroupQueryAttention has no norms, and gives a prompt's rows the same positions."""
    inputs = {role_of(node, at): value for at, value in enumerate(node.inputs) if value is not None}
    settings = settings_of(node)
    heads = {"query": settings["num_heads"], "key": settings["kv_num_heads"]}
    has_norms = "query_gain" in inputs
    if "key" not in inputs:
        size = fresh(inputs["query_gain"], 0) if has_norms else fresh(inputs["past_key"], 3)
        widths = [each * size for each in (heads["query"], heads["key"], heads["key"])]
        parts = [
            builder.slice(operand(node), 2, end - width, end)
            for width, end in zip(widths, itertools.accumulate(widths), strict=True)
        ]
        inputs["query"], inputs["key"], inputs["value"] = parts
    for role, epsilon in zip(
        heads, operators.HEAD_NORM_EPSILONS if has_norms else (), strict=False
    ):
        by_head = builder.op("Reshape", inputs[role], builder.shape((0, 0, heads[role], -1)))
        gain = inputs.pop(f"{role}_gain")
        normed = builder.op(_RMS_NORM, by_head, gain, epsilon=settings.pop(epsilon))
        inputs[role] = builder.op("Reshape", normed, builder.shape((0, 0, -1)))
    if "positions" in inputs:
        if replays_its_past(node) and (check := produced_by(inputs["positions"], "Add")):
            inputs["positions"] = operand(check)  # Its other summand stops the CPU's kernel.
        angles = [inputs.pop(role) for role in ("positions", "cos", "sin")]
        del settings["do_rotary"]
        interleaved = settings.pop("rotary_interleaved", None)
        for role, count in heads.items():
            inputs[role] = _rotated(builder, inputs[role], angles, count, interleaved)
    roles = record_of(node).inputs
    return builder.results(kind(node), *map(inputs.get, roles), outputs=3, **settings)


def _rotated(
    builder: Builder, rows: ir.Value, angles: list[ir.Value], heads: int, interleaved: int | None
) -> ir.Value:
    """Rotate as many channels of each head as the tables cover."""
    by_head, flat = builder.shape((0, 0, heads, -1)), builder.shape((0, 0, -1))
    whole, width = builder.op("Reshape", rows, by_head), 2 * fresh(angles[1], 1)
    front = builder.op("Reshape", builder.slice(whole, 3, 0, width), flat)
    turned = builder.call(operators.ROTARY, front, *angles, interleaved=interleaved)
    rest = builder.slice(whole, 3, width, fresh(whole, 3))
    joined = builder.op("Concat", builder.op("Reshape", turned, by_head), rest, axis=3)
    return builder.op("Reshape", joined, flat)


def packed_attention(builder: Builder, node: ir.Node) -> list[ir.Value]:
    (offsets,) = inputs_with_role(node, "offsets")
    length, count = fresh(offsets, 1), fresh(operand(node), 0)
    given = input_with_role(node, "attention_bias")
    bias = builder.constant(0) if given is None else builder.cast(given, FLOAT)
    flat = builder.op("Reshape", offsets, builder.shape((-1,)))
    rows = _attend_by_row(builder, node, length, bias)
    return [builder.op("Gather", rows, builder.slice(flat, 0, 0, count))]


def paged_attention(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """The tool emits it with an empty past, so the pages play no part in the result.

    Nor does a sink, which it gives only to a node on zeros.
    """
    (bounds,) = inputs_with_role(node, "size")
    longest = builder.op("Gather", builder.cast(bounds, INT64), builder.scalar(0))
    places = builder.op("Range", builder.scalar(0), longest, builder.scalar(1))
    length = fresh(places, 0)
    is_future = builder.op("Less", builder.reshape(places, (length,), (length, 1)), places)
    bias = builder.op("Where", is_future, builder.constant(_HIDDEN), builder.constant(0))
    _, is_real = _by_row(builder, node, length)
    flags = builder.op("Reshape", is_real, builder.shape((-1,)))
    return [builder.op("Compress", _attend_by_row(builder, node, length, bias), flags, axis=0)]


def _by_row(builder: Builder, node: ir.Node, length: Size) -> tuple[ir.Value, ir.Value]:
    """Return [batch, length] twice: the token at each place of a row, and if it is real."""
    (bounds,) = inputs_with_role(node, "starts")
    column = builder.op("Reshape", builder.cast(bounds, INT64), builder.shape((-1, 1)))
    starts, ends = builder.slice(column, 0, 0, -1), builder.slice(column, 0, 1, fresh(bounds, 0))
    tokens = builder.op("Add", starts, builder.range(length))
    is_real = builder.op("Less", tokens, ends)
    return builder.op("Where", is_real, tokens, starts), is_real


def _attend_by_row(builder: Builder, node: ir.Node, length: Size, bias: ir.Value) -> ir.Value:
    """Pad the rows on the right, attend, and return [batch * length, channels]."""
    tokens, is_real = _by_row(builder, node, length)
    batch, width, heads = fresh(tokens, 0), fresh(operand(node), 1), attribute(node, "num_heads")
    kv_heads = attribute(node, "kv_num_heads", heads)
    query, key, value = (
        builder.op("Gather", builder.cast(each, FLOAT), tokens) for each in operands(node)[:3]
    )

    def repeated(rows: ir.Value) -> ir.Value:
        by_head = builder.op("Reshape", rows, builder.shape((0, 0, kv_heads, 1, -1)))
        every = builder.op("Expand", by_head, builder.shape((heads // kv_heads, 1)))
        return builder.op("Reshape", every, builder.shape((0, 0, -1)))

    keys = View.of(is_real, (batch, length)).reshape((batch, 1, 1, length))
    is_visible = builder.view(keys.expand((batch, 1, length, length)))
    output = builder.call(
        operators.MULTI_HEAD,
        query,
        repeated(key),
        repeated(value),
        None,
        None,
        builder.op("Where", is_visible, bias, builder.constant(_HIDDEN)),
        num_heads=heads,
        scale=attribute(node, "scale"),
    )
    rows = builder.op("Reshape", output, builder.shape((-1, width)))
    return builder.cast(rows, node.outputs[0].dtype or FLOAT)
