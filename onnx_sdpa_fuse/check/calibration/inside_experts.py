"""The values within a MoE node, written out beside it so that their ranges can be measured.

A GPU stores them in the node's type, so they may overflow where its result would not. A Loop gives
each expert its own tokens, which costs no more than the node itself.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import attribute, graph_of, operand, optional_input
from onnx_sdpa_fuse.graph.tensors import BOOL, INT64

_PLAIN = {"relu": "Relu", "gelu": operators.FAST_GELU, "identity": "Identity"}
_THIRD_WEIGHTS = 6


def write_out_inside(node: ir.Node, edit: Edit) -> list[ir.Value]:
    """Add a Loop before `node`, and return the values of its body. Nothing for an unknown form."""
    name = attribute(node, "activation_type", "relu")
    is_interleaved = name == "swiglu" and attribute(node, "swiglu_fusion") == 1
    is_known = is_interleaved or name in (*_PLAIN, "silu")
    if not is_known or optional_input(node, _THIRD_WEIGHTS) is not None:
        return []
    outer, inner = edit.new_builder(), edit.new_builder()
    tokens, logits = outer.op("Flatten", operand(node), axis=-1), operand(node, 1)
    best, _ = outer.node("TopK", logits, outer.shape((attribute(node, "k", 1),)), outputs=2)
    is_chosen = outer.op("Not", outer.op("Less", logits, outer.along("ReduceMin", best, 1)))

    expert, going = (ir.val(edit.names("turn"), each, ir.Shape(())) for each in (INT64, BOOL))
    rows = inner.op("Compress", tokens, inner.op("Gather", is_chosen, expert, axis=1), axis=0)
    first = _layer(inner, rows, node, 2, expert)
    activated = _activation(inner, first, node, name)
    second = _layer(inner, activated, node, 4, expert)
    goes_on = inner.op("Identity", going)
    goes_on.dtype = BOOL
    body = ir.Graph([expert, going], [goes_on], nodes=inner.nodes, name=edit.names("experts"))

    experts = outer.op("Gather", outer.op("Shape", logits), outer.scalar(1))
    inputs = experts, outer.constant(True, BOOL)
    loop = ir.node("Loop", inputs, {"body": body}, num_outputs=0, name=edit.names("experts"))
    graph_of(node).insert_before(node, [*outer.nodes, loop])
    return [first, activated, second]


def _layer(builder: Builder, rows: ir.Value, node: ir.Node, at: int, expert: ir.Value) -> ir.Value:
    """The node's weights are its input `at`, and their bias follows."""
    result = builder.op("Gemm", rows, builder.op("Gather", operand(node, at), expert), transB=1)
    bias = optional_input(node, at + 1)
    return result if bias is None else builder.op("Add", result, builder.op("Gather", bias, expert))


def _activation(builder: Builder, rows: ir.Value, node: ir.Node, name: str) -> ir.Value:
    if name in _PLAIN:
        return builder.call(_PLAIN[name], rows)
    if name == "silu":
        return builder.call(operators.QUICK_GELU, rows, alpha=1.0)
    end, axis, step = (builder.shape((each,)) for each in (2**31, 1, 2))
    gate, up = (builder.op("Slice", rows, builder.shape((at,)), end, axis, step) for at in (0, 1))
    if (limit := attribute(node, "swiglu_limit")) is not None:
        gate = builder.op("Clip", gate, None, builder.constant(limit))
        up = builder.op("Clip", up, builder.constant(-limit), builder.constant(limit))
    opened = builder.call(
        operators.QUICK_GELU, gate, alpha=attribute(node, "activation_alpha", 1.0)
    )
    shift = builder.constant(attribute(node, "activation_beta", 0))
    return builder.op("Mul", opened, builder.op("Add", up, shift))
