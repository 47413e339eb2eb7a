"""The linear layers that make query, key and value from one tensor."""

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from ..block import Block, Projection, Tensor
from ..facts.store import RULE_FAILURES, Facts, UnknownError
from ..graphs import attribute, operands, produced_by, readers
from ..views import Part, View
from .layouts import trace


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
    except RULE_FAILURES:
        return block
    return dataclasses.replace(block, projection=projection)


def _projection(tensors: tuple[Tensor, ...], block: Block, facts: Facts) -> Projection:
    width = block.heads * block.head_size
    bases = [_plain_base(tensor.view.transpose((0, 2, 1, 3)), facts) for tensor in tensors]
    parts = [base for base in bases if isinstance(base, Part) and base.view.is_plain]
    if parts:
        thirds = [(parts[0].view, at * width, (at + 1) * width) for at in range(3)]
        if [(p.view, p.start, p.stop) for p in parts] != thirds or parts[0].view.shape[
            -1
        ] != 3 * width:
            raise UnknownError
        bases, width = [parts[0].view.base], 3 * width
    layers = [_linear(base, facts) for base in bases]
    if len({layer.source for layer in layers}) > 1 or tensors[0].dtype != block.dtype:
        raise UnknownError
    if any(layer.weights.shape[1] != width for layer in layers):
        raise UnknownError
    if {layer.bias.shape for layer in layers if layer.bias} != {(width,)}:
        raise UnknownError
    if not all(_feeds_only(layer.product, block) for layer in layers):
        raise UnknownError  # The original projections would run as well.
    source = layers[0].source.reshape((block.batch, block.queries, layers[0].weights.shape[0]))
    return Projection(
        source, tuple(each.weights for each in layers), tuple(each.bias for each in layers)
    )


def _plain_base(view: View, facts: Facts) -> object:
    """What `view` merely reshapes, seen through a Split or Slice of a packed projection."""
    if view.is_plain and isinstance(view.base, ir.Value):
        view = trace(view.base, facts, cuts="all").view
    if not view.is_plain:
        raise UnknownError
    return view.base


def _linear(value: object, facts: Facts) -> _Linear:
    if not isinstance(value, ir.Value):
        raise UnknownError
    product, biases = value, []
    if addition := produced_by(value, "Add"):
        product, *biases = sorted(operands(addition), key=facts.fixed.__contains__)
    node = produced_by(product, "MatMul", "Gemm")
    if node is None or attribute(node, "transA"):
        raise UnknownError
    source, weights, *own_biases = operands(node)
    biases += own_biases
    is_scaled = any(attribute(node, name, 1) != 1 for name in ("alpha", "beta"))
    if is_scaled or len(biases) > 1 or len(facts.shape(weights)) != 2:
        raise UnknownError
    if not facts.fixed.issuperset((weights, *biases)):
        raise UnknownError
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
