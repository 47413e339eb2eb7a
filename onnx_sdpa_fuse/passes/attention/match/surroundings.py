"""Whether a Softmax is attention in some form, even one that cannot be fused."""

import itertools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import kind, operands, readers
from onnx_sdpa_fuse.symbolic import sizes

_PRODUCTS = traits.CONTRACTIONS | {
    *("MatMulInteger", "QLinearMatMul", "com.microsoft.MatMulIntegerToFloat"),
    *("com.microsoft.MatMulNBits", "com.microsoft.DynamicQuantizeMatMul", "Conv", "ConvInteger"),
}
# Scores pass through none of these, and most other tensors soon do.
_ENDS = traits.NORMS | traits.SKIP_NORMS | traits.ATTENTIONS | {"Shape", "ReduceMean", "TopK"}
_MOST_NODES = 1000
_MOST_HEADS = 128


def has_stored_operand(product: ir.Node, facts: Facts) -> bool:
    pair = operands(product)[:4:3] if kind(product) == "QLinearMatMul" else operands(product)[:2]
    return not facts.fixed.isdisjoint(pair)


def lies_between_products(node: ir.Node, facts: Facts) -> bool:
    """Whether products of two run-time tensors lead to `node`, and follow from it."""
    return follows_product(node, facts) and _reaches(node, _later, facts)


def follows_product(node: ir.Node, facts: Facts) -> bool:
    return _reaches(node, _earlier, facts)


def _earlier(node: ir.Node) -> Iterable[ir.Node]:
    return filter(None, (value.producer() for value in operands(node)))


def _later(node: ir.Node) -> Iterable[ir.Node]:
    return (reader for value in node.outputs for reader in readers(value))


def _reaches(start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]], facts: Facts) -> bool:
    pending, seen = [start], {start}
    for node in itertools.islice(pending, _MOST_NODES):
        if kind(node) in _PRODUCTS and not has_stored_operand(node, facts):
            return True
        is_linear_layer = kind(node) in _PRODUCTS and not _mixes_heads(node, facts)
        if not (is_linear_layer or kind(node) in _ENDS):
            pending += (fresh := [each for each in step(node) if each not in seen])
            seen.update(fresh)
    return False


def _mixes_heads(product: ir.Node, facts: Facts) -> bool:
    """Talking heads multiply scores of rank 4 with a small square matrix."""
    shapes = {value in facts.fixed: facts.raw(value).shape or () for value in operands(product)[:2]}
    matrix = shapes.get(True, ())[:2]
    is_square = len(matrix) == 2 and matrix[0] == matrix[1]
    return len(shapes.get(False, ())) == 4 and is_square and sizes.at_most(matrix[0], _MOST_HEADS)
