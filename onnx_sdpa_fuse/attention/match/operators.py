"""Attention that is one node already, read as a `Block` so that it can be dispatched anew."""

import math

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.match import precision
from onnx_sdpa_fuse.attention.match.geometry import without_repeats
from onnx_sdpa_fuse.attention.results import find_results
from onnx_sdpa_fuse.facts.bias import (
    Add,
    BiasStep,
    HideFuture,
    HideLowest,
    Hiding,
    Select,
    Tensor,
    hiding_level,
)
from onnx_sdpa_fuse.facts.layouts import Traced, trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    input_with_role,
    is_used,
    kind,
    label,
    operand,
    role_of,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.operators import MULTI_HEAD, STANDARD_ATTENTION
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View

# For each operator, the attributes that this module reads.
_READABLE = {
    STANDARD_ATTENTION: {"q_num_heads", "kv_num_heads", "scale", "softcap", "is_causal"},
    MULTI_HEAD: {"num_heads", "scale", "unidirectional"},
}
_WITHOUT_EFFECT = {"softmax_precision", "qk_matmul_output_mode", "mask_filter_value"}


def match_operator(node: ir.Node, facts: Facts) -> Block:
    _check_readable(node)
    dtype = facts.dtype(operand(node))
    precision.check_supported(dtype, node)
    assert dtype is not None
    traced = [trace(operand(node, at), facts, cuts="useful") for at in range(3)]
    query, key, value = (_heads_first(each, node, at) for at, each in enumerate(traced))
    key, value = without_repeats(key, value)
    shape = (*query.shape[:3], key.shape[2])
    scale = attribute(node, "scale") or None
    if scale is None and isinstance(query.shape[3], int):
        scale = query.shape[3] ** -0.5
    is_sound = (
        all(isinstance(view.shape[1], int) for view in (query, key))
        and key.shape[:3] == value.shape[:3]
    )
    if scale is None or scale < 0 or not is_sound or any(each.dtype != dtype for each in traced):
        raise Refusal(node, "Its heads or its scale are not fixed.")
    output = View.by_head(None, (*shape[:3], value.shape[3]))
    if len(facts.shape(node.outputs[0])) == 3:
        output = output.transpose((0, 2, 1, 3)).reshape(facts.shape(node.outputs[0]))
    results = find_results(node.outputs[0], Tensor(output, dtype), facts)
    return Block(
        node=node,
        dtype=dtype,
        query=Tensor(query, dtype),
        key=Tensor(key, dtype),
        value=Tensor(value, dtype),
        results=results,
        scale=scale,
        has_default_scale=precision.is_default_scale(scale, query.shape[3], dtype),
        cap=attribute(node, "softcap") or None,
        bias=_bias(node, shape, dtype, facts),
        hiding=Hiding(hiding_level(node, [dtype])),
        zeroes_empty_rows=kind(node) == STANDARD_ATTENTION,
        bypassed=(*(v for each in traced for v in each.passed), *(r.value for r in results)),
    )


def mask_of(node: ir.Node) -> ir.Value | None:
    return input_with_role(node, "attention_bias")


def _check_readable(node: ir.Node) -> None:
    roles = {role_of(node, at) for at, value in enumerate(node.inputs) if value is not None}
    has_plain_inputs = roles - {"attention_bias"} == {"query", "key", "value"}
    has_plain_settings = set(node.attributes) <= _READABLE[kind(node)] | _WITHOUT_EFFECT
    if any(map(is_used, node.outputs[1:])) or not (has_plain_inputs and has_plain_settings):
        raise Refusal(node, "It has a cache, key lengths or options that are not rewritten.")


def _heads_first(traced: Traced, node: ir.Node, position: int) -> View:
    view = traced.view
    if len(view.axes) == 4:
        return view
    name = "kv_num_heads" if position else "q_num_heads"
    heads = attribute(node, name) or attribute(node, "num_heads")
    size = sizes.divide_exactly(view.shape[2], heads) if heads and len(view.axes) == 3 else None
    if size is None:
        raise Refusal(node, "Its head size is not fixed.")
    return view.reshape((*view.shape[:2], heads, size)).transpose((0, 2, 1, 3))


def _bias(node: ir.Node, shape: Shape, dtype: ir.DataType, facts: Facts) -> tuple[BiasStep, ...]:
    steps: list[BiasStep] = []
    if (mask := mask_of(node)) is not None:
        traced = trace(mask, facts)
        fits = 1 <= len(traced.view.shape) <= 4 and all(
            a in (1, b) or not isinstance(a, int)
            for a, b in zip(traced.view.shape[::-1], shape[::-1], strict=False)
        )
        # The standard pads a short mask with -inf, which is not a broadcast.
        if (
            not fits
            or (traced.view.shape[-1] == 1 != shape[3])
            or traced.dtype not in (dtype, ir.DataType.BOOL)
        ):
            raise Refusal(node, f"The mask of {label(node)} does not match its scores.")
        tensor = Tensor(traced.view.expand(shape), traced.dtype)
        steps.append(Add(tensor) if traced.dtype == dtype else Select(tensor, True, -math.inf))
        if kind(node) == STANDARD_ATTENTION and traced.dtype == dtype:
            steps.append(HideLowest(float(dtype.min)))
    if attribute(node, "unidirectional") and shape[2] != shape[3]:
        raise Refusal(node, "Its causal alignment differs between the CPU and CUDA.")
    if attribute(node, "unidirectional") and steps:
        raise Refusal(node, "With a bias, its rows without a visible key differ by kernel.")
    if attribute(node, "is_causal") or attribute(node, "unidirectional"):
        steps.append(HideFuture(0))
    return tuple(steps)
