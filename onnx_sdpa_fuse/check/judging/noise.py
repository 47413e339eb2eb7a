"""A quantised model's own noise, which is the limit of what can be compared.

Where activations are rounded to 8 bits, the smallest change before a layer rounds them otherwise.
To measure what that does, a copy of the model gets a dither of one step before each rounding.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    kind,
    operand,
    operands,
    opset_of,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

_STEPS = 255
_DITHER_FREQUENCY = 1009.0  # Turns of the sine for each step, so that neighbours are unrelated.
_INT8_ACTIVATIONS = 4  # The `accuracy_level` of MatMulNBits.


def rounding_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that round a run-time tensor to integers, on the CPU at least."""
    return [node for node in model.graph.all_nodes() if _rounds_its_data(node)]


def _rounds_its_data(node: ir.Node) -> bool:
    if kind(node) in ("DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"):
        return True
    if kind(node) == "QuantizeLinear":
        return stored_tensor(operand(node)) is None
    if kind(node) == operators.QUANTISED_MATMUL:
        return bool(attribute(node, "accuracy_level") == _INT8_ACTIVATIONS)
    if kind(node) != "MatMul":
        return False
    # onnxruntime joins such a pair to a MatMulNBits that rounds.
    data, weights = (produced_by(value, "DequantizeLinear") for value in operands(node))
    return weights is not None and data is None


def add_dither(model: ir.Model) -> None:
    facts, edit = analyses_of(model).main_facts, Edit(model, opset_of(model))
    for node in rounding_nodes(model):
        builder, dtype = edit.builder(graph_of(node)), facts.dtype(operand(node)) or FLOAT
        data = builder.cast(operand(node), FLOAT)
        if kind(node) == "QuantizeLinear" and facts.number(operand(node, 1)) is not None:
            step = builder.cast(operand(node, 1), FLOAT)
        else:
            ends = (builder.op(name, data, keepdims=0) for name in ("ReduceMax", "ReduceMin"))
            step = builder.op("Div", builder.op("Sub", *ends), builder.constant(_STEPS))
            step = builder.op("Max", step, builder.constant(1e-30))
        turns = builder.op(
            "Mul", builder.op("Div", data, step), builder.constant(_DITHER_FREQUENCY)
        )
        half_step = builder.op("Mul", step, builder.constant(0.5))
        dither = builder.op("Mul", builder.op("Sin", turns), half_step)
        edit.replace_input(node, 0, builder.cast(builder.op("Add", data, dither), dtype))
    edit.commit()
