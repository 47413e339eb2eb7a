"""The linear layers that make query, key and value from one tensor."""

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, operands, produced_by, readers
from onnx_sdpa_fuse.passes.attention.block import Block, Projection
from onnx_sdpa_fuse.symbolic.views import Part, View


class _Linear(NamedTuple):
    source: View
    weights: View
    bias: View | None
    product: ir.Value


def with_projection(block: Block, facts: Facts) -> Block:
    """`block` with its projections described, if it is self-attention straight on them."""
    tensors = (block.query, block.key, block.value)
    if block.cache or block.query_scales or len({(t.view.shape, t.dtype) for t in tensors}) > 1:
        return block
    try:
        projection = _projection(tensors, block, facts)
    except UnprovenError:
        return block
    return dataclasses.replace(block, projection=projection)


def _projection(tensors: tuple[Tensor, ...], block: Block, facts: Facts) -> Projection:
    width = block.heads * block.head_size
    bases = [_plain_base(tensor.view.transpose((0, 2, 1, 3)), facts) for tensor in tensors]
    parts = [base for base in bases if isinstance(base, Part) and base.view.is_plain]
    if parts:
        thirds = [(parts[0].view, at * width, (at + 1) * width) for at in range(3)]
        found = [(part.view, part.start, part.stop) for part in parts]
        if found != thirds or parts[0].view.shape[-1] != 3 * width:
            raise UnprovenError("its thirds are not query, key and value")
        bases, width = [parts[0].view.base], 3 * width
    layers = [_linear(base, facts) for base in bases]
    if len({layer.source for layer in layers}) > 1 or tensors[0].dtype != block.dtype:
        raise UnprovenError("the layers read different tensors")
    if any(layer.weights.shape[1] != width for layer in layers):
        raise UnprovenError("a layer has another width")
    if {layer.bias.shape for layer in layers if layer.bias} != {(width,)}:
        raise UnprovenError("the layers have no plain bias")
    if not all(_feeds_only(layer.product, block) for layer in layers):
        raise UnprovenError("the original projections would run as well")
    source = layers[0].source.reshape((block.batch, block.queries, layers[0].weights.shape[0]))
    return Projection(
        source, tuple(each.weights for each in layers), tuple(each.bias for each in layers)
    )


def _plain_base(view: View, facts: Facts) -> object:
    """What `view` merely reshapes, seen through a Split or Slice of a packed projection."""
    if view.is_plain and isinstance(view.base, ir.Value):
        view = trace(view.base, facts, cuts="all").view
    if not view.is_plain:
        raise UnprovenError("an operand is rearranged after its layer")
    return view.base


def _linear(value: object, facts: Facts) -> _Linear:
    if not isinstance(value, ir.Value):
        raise UnprovenError("an operand is a copy")
    product, biases = value, []
    if addition := produced_by(value, "Add"):
        product, *biases = sorted(operands(addition), key=facts.fixed.__contains__)
    node = produced_by(product, "MatMul", "Gemm")
    if node is None or attribute(node, "transA"):
        raise UnprovenError("an operand is not a linear layer's")
    source, weights, *own_biases = operands(node)
    biases += own_biases
    is_scaled = any(attribute(node, name, 1) != 1 for name in ("alpha", "beta"))
    if is_scaled or len(biases) > 1 or len(facts.shape(weights)) != 2:
        raise UnprovenError("a layer is scaled, or has several biases")
    if not facts.fixed.issuperset((weights, *biases)):
        raise UnprovenError("the weights are not stored")
    matrix = facts.view(weights).transpose((1, 0) if attribute(node, "transB") else (0, 1))
    rows = trace(source, facts).view
    bias = facts.view(biases[0]) if biases else None
    return _Linear(rows if rows.is_plain else facts.view(source), matrix, bias, product)


def _feeds_only(product: ir.Value, block: Block) -> bool:
    own = set(block.bypassed)
    pending = [(product, 0)]
    for value, steps in pending:
        if value.is_graph_output() or (steps > 3 and value not in own):
            return False
        for node in readers(value):
            if node is block.anchor or (
                node.op_type in ("MatMul", "Einsum") and node.outputs[0] in own
            ):
                continue
            if not node.outputs[0].uses() or (value in own and not own.intersection(node.outputs)):
                return False
            pending += [(output, steps + 1) for output in node.outputs]
    return True


def packed(builder: Builder, projection: Projection, dtype: ir.DataType) -> list[ir.Value]:
    """Weights and bias. onnxruntime joins them as it loads the model, so the file keeps its own."""
    biases = [
        bias or View.of(builder.constant([0], dtype), (1,)).expand(weights.shape[1:])
        for bias, weights in zip(projection.biases, projection.weights, strict=True)
    ]
    parts = ([builder.view(view) for view in views] for views in (projection.weights, biases))
    return [builder.op("Concat", *each, axis=-1) if len(each) > 1 else each[0] for each in parts]


def with_own_projections(builder: Builder, block: Block) -> Block:
    """`block` with query, key and value made in this branch, so that other branches skip them."""
    assert block.projection is not None
    source, width = builder.view(block.projection.source), block.heads * block.head_size
    outputs = []
    for weights, bias in zip(block.projection.weights, block.projection.biases, strict=True):
        product = builder.op("MatMul", source, builder.shared.view(weights))
        outputs.append(builder.op("Add", product, builder.shared.view(bias)) if bias else product)
    if len(outputs) == 1:
        assert isinstance(width, int)
        outputs = [builder.slice(outputs[0], 2, at * width, (at + 1) * width) for at in range(3)]
    shape = block.query.view.shape
    query, key, value = (Tensor(View.by_head(each, shape), block.dtype) for each in outputs)
    return dataclasses.replace(block, query=query, key=key, value=value)
