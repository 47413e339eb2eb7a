"""A model's own noise, which is the limit of what can be compared.

Where activations are rounded to 8 bits, the smallest change before a layer rounds them otherwise.
Other models amplify the last digit of a float, as a vocoder's phase does. To measure either, a
copy of the model gets a dither of one step wherever it rounds.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    kind,
    operand,
    operands,
    opset_of,
    produced_by,
    reader_results,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

_STEPS = 255
_DITHER_FREQUENCY = 1009.0  # Turns of the sine for each step, so that neighbours are unrelated.
_INT8_ACTIVATIONS = 4  # The `accuracy_level` of MatMulNBits.
# Two right kernels for one of these differ in the last digits of their results.
_INEXACT = operators.MIXING | operators.ATTENTIONS | operators.SOFTMAXES | operators.GELUS
_INEXACT |= operators.NORMS | operators.SKIP_NORMS | {"Sqrt", "Erf", "Tanh", "Sigmoid"}


def _inexact_results(model: ir.Model, facts: Facts) -> list[ir.Value]:
    results = (node.outputs[0] for node in model.graph.all_nodes() if kind(node) in _INEXACT)
    return [each for each in results if each not in facts.constants and not facts.is_size(each)]


def inexact_values(model: ir.Model, facts: Facts) -> set[ir.Value]:
    """Return the values that may change when a model rounds otherwise."""
    return set(walk(_inexact_results(model, facts), reader_results))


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
    """Dither the roundings to integers, or if there are none, the last digits of floats."""
    facts, edit = analyses_of(model).main_facts, Edit(model, opset_of(model))
    for node in (rounding := rounding_nodes(model)):
        edit.replace_input(node, 0, _dithered_by_a_step(edit.builder(graph_of(node)), node, facts))
    for value in () if rounding else _inexact_results(model, facts):
        if (dtype := facts.dtype(value)) and dtype in PRECISIONS:
            users = value.consumers()
            dithered = _dithered_by_a_digit(edit.builder(graph_of(value)), value, dtype)
            edit.insert_after(value, dithered, users)
    edit.commit()


def _dithered_by_a_step(builder: Builder, node: ir.Node, facts: Facts) -> ir.Value:
    data = builder.cast(operand(node), FLOAT)
    if kind(node) == "QuantizeLinear" and facts.number(operand(node, 1)) is not None:
        step = builder.cast(operand(node, 1), FLOAT)
    else:
        ends = (builder.op(name, data, keepdims=0) for name in ("ReduceMax", "ReduceMin"))
        step = builder.op("Div", builder.op("Sub", *ends), builder.constant(_STEPS))
        step = builder.op("Max", step, builder.constant(1e-30))
    half_step = builder.op("Mul", step, builder.constant(0.5))
    dither = builder.op("Mul", _scrambled(builder, builder.op("Div", data, step)), half_step)
    return builder.cast(builder.op("Add", data, dither), facts.dtype(operand(node)) or FLOAT)


def _dithered_by_a_digit(builder: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Whole numbers stay as they are: they may be counts, or the ones of a mask."""
    data = builder.cast(value, FLOAT)
    fraction = builder.op("Sub", data, builder.op("Floor", data))
    step = builder.op("Mul", data, builder.constant(2 * float(dtype.eps)))
    dither = builder.op("Mul", _scrambled(builder, fraction), step)
    return builder.cast(builder.op("Add", data, dither), dtype)


def _scrambled(builder: Builder, value: ir.Value) -> ir.Value:
    """Return numbers between -1 and 1 that look random."""
    return builder.op("Sin", builder.op("Mul", value, builder.constant(_DITHER_FREQUENCY)))
