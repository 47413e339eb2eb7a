"""A quantised model that keeps its weights, and computes with activations in floats.

In a model with outliers, rounding noise is as large as a wrong scale. Without that noise, two
models with the same weights agree as closely as any others.
"""

from collections import Counter

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.quantised import QuantisedProduct, quantised_product
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    inputs_with_role,
    kind,
    operand,
    opset_of,
    optional_input,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

# These apply a plain operator to two tensors of codes, each followed by its scale and zero point.
_ON_CODES = {
    "QLinearMatMul": "MatMul",
    "com.microsoft.QLinearAdd": "Add",
    "com.microsoft.QLinearMul": "Mul",
}


def _products(model: ir.Model) -> dict[ir.Value, QuantisedProduct]:
    found = {}
    for graph, facts in analyses_of(model).facts.items():
        for node in filter(facts.is_live, graph):
            try:
                product = quantised_product(node.outputs[0], facts)
            except UnprovenError:  # Its rounding stays, and counts as noise.
                continue
            if product is not None:
                found[node.outputs[0]] = product
    return found


def count_codes(model: ir.Model) -> Counter[int]:
    """Return how often each byte stands in the quantised weights. Joining layers keeps that."""
    codes = {each.codes for each in _products(model).values()}
    for node in model.graph.all_nodes():
        codes.update(inputs_with_role(node, "weights") if kind(node) == "QLinearMatMul" else ())
        codes.update([operand(node)] if kind(node) == "DequantizeLinear" else ())
    counts = np.zeros(256, np.int64)
    for tensor in filter(None, map(stored_tensor, codes)):
        if tensor.size > 1:  # A factor is no weight, and a wrong one must be found.
            counts += np.bincount(np.frombuffer(tensor.tobytes(), np.uint8), minlength=256)
    return +Counter(dict(enumerate(counts.tolist())))


def remove_rounding(model: ir.Model) -> None:
    edit = Edit(model, opset_of(model))
    for value, product in _products(model).items():
        builder = edit.builder(graph_of(value))
        result = _in_floats(builder, product)
        edit.replace(value, builder.op("Add", result, product.bias) if product.bias else result)
    edit.commit()
    _StoredScales(model).remove_rounding()


def _in_floats(builder: Builder, product: QuantisedProduct) -> ir.Value:
    encoding = product.encoding
    tensors, settings = [builder.view(each) for each in encoding.tensors], dict(encoding.settings)
    if encoding.operator == operators.QUANTISED_MATMUL:
        settings |= {"N": product.shape[1], "accuracy_level": None}
        return builder.call(encoding.operator, product.source, *tensors, **settings)
    if encoding.operator == "DequantizeLinear":
        weights = builder.op(encoding.operator, *tensors, **settings)
        return builder.op("MatMul", product.source, weights)
    codes, scales, *zero_points = (builder.cast(each, FLOAT) for each in tensors)
    centred = builder.op("Sub", codes, *zero_points) if zero_points else codes
    return builder.op("MatMul", product.source, builder.op("Mul", centred, scales))


class _StoredScales:
    """Static quantisation: each tensor of codes gets a twin in floats, clipped but not rounded."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._edit = model, Edit(model, opset_of(model))
        self._facts: Facts = analyses_of(model).main_facts
        self._twins: dict[ir.Value, ir.Value] = {}

    def remove_rounding(self) -> None:
        for node in list(self._model.graph.all_nodes()):
            builder = self._edit.builder(graph_of(node))
            if kind(node) == "DequantizeLinear":
                self._dequantise(builder, node)
            elif (twin := self._twin_of(builder, node)) is not None:
                self._twins[node.outputs[0]] = twin
        self._edit.commit()

    def _dequantise(self, builder: Builder, node: ir.Node) -> None:
        result = node.outputs[0]
        if operand(node) in self._twins and self._is_one_number(operand(node, 1)):
            dtype = self._facts.dtype(result) or FLOAT
            self._edit.replace(result, builder.cast(self._decoded(builder, node, 0), dtype))
        else:  # The two signs keep onnxruntime from joining it with a layer to one that rounds.
            users = result.consumers()
            self._edit.insert_after(result, builder.op("Neg", builder.op("Neg", result)), users)

    def _twin_of(self, builder: Builder, node: ir.Node) -> ir.Value | None:
        if kind(node) == "QuantizeLinear" and operand(node) not in self._facts.constants:
            if self._is_one_number(operand(node, 1)):
                return self._encoded(builder, builder.cast(operand(node), FLOAT), node, 1)
        elif kind(node) in _ON_CODES:
            factors = (self._decoded(builder, node, at) for at in (0, 3))
            return self._encoded(builder, builder.op(_ON_CODES[kind(node)], *factors), node, 6)
        elif kind(node) in operators.REARRANGING and operand(node) in self._twins:
            twin = self._twins[operand(node)]
            return builder.call(kind(node), twin, *node.inputs[1:], **settings_of(node))
        return None

    def _is_one_number(self, value: ir.Value) -> bool:
        return self._facts.raw(value).shape in ((), (1,))

    def _decoded(self, builder: Builder, node: ir.Node, at: int) -> ir.Value:
        """Return the numbers that the input `at` stands for. Its scale and zero point follow."""
        codes = self._twins.get(operand(node, at)) or builder.cast(operand(node, at), FLOAT)
        if zero_point := optional_input(node, at + 2):
            codes = builder.op("Sub", codes, builder.cast(zero_point, FLOAT))
        return builder.op("Mul", codes, builder.cast(operand(node, at + 1), FLOAT))

    def _encoded(self, builder: Builder, data: ir.Value, node: ir.Node, at: int) -> ir.Value:
        """Return `data` in steps of the scale at `at`. Clipping stays: it may stand for a Relu."""
        codes = builder.op("Div", data, builder.cast(operand(node, at), FLOAT))
        dtype = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
        if zero_point := optional_input(node, at + 1):
            codes = builder.op("Add", codes, builder.cast(zero_point, FLOAT))
            dtype = self._facts.dtype(zero_point) or dtype
        codes = builder.op("Max", codes, builder.constant(float(dtype.min)))
        return builder.op("Min", codes, builder.constant(float(dtype.max)))
