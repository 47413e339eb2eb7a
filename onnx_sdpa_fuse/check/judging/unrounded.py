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
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, opset_of
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.rewriting.analyses import analyses_of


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
    counts = np.zeros(256, np.int64)
    for tensor in filter(None, {stored_tensor(each.codes) for each in _products(model).values()}):
        counts += np.bincount(np.frombuffer(tensor.tobytes(), np.uint8), minlength=256)
    return +Counter(dict(enumerate(counts.tolist())))


def remove_rounding(model: ir.Model) -> None:
    edit = Edit(model, opset_of(model))
    for value, product in _products(model).items():
        builder = edit.builder(graph_of(value))
        result = _in_floats(builder, product)
        edit.replace(value, builder.op("Add", result, product.bias) if product.bias else result)
    edit.commit()


def _in_floats(builder: Builder, product: QuantisedProduct) -> ir.Value:
    encoding = product.encoding
    tensors, settings = [builder.view(each) for each in encoding.tensors], dict(encoding.settings)
    if encoding.operator == operators.QUANTISED_MATMUL:
        settings |= {"N": product.shape[1], "accuracy_level": None}
        return builder.call(encoding.operator, product.source, *tensors, **settings)
    if encoding.operator == "DequantizeLinear":
        # The two signs keep onnxruntime from joining the nodes to one that rounds.
        weights = builder.op("Neg", builder.op(encoding.operator, *tensors, **settings))
        return builder.op("Neg", builder.op("MatMul", product.source, weights))
    codes, scales, *zero_points = (builder.cast(each, FLOAT) for each in tensors)
    centred = builder.op("Sub", codes, *zero_points) if zero_points else codes
    return builder.op("MatMul", product.source, builder.op("Mul", centred, scales))
