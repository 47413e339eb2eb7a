"""Whether a Softmax is attention in some form, even one that cannot be fused."""

import itertools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.contraction import has_stored_operand
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, operands, producers, readers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes

# Scores pass through none of these, and most other tensors soon do.
_ENDS = (
    operators.NORMS | operators.SKIP_NORMS | operators.ATTENTIONS | {"Shape", "ReduceMean", "TopK"}
)
_MOST_NODES = 1000
_MOST_HEADS = 128


def lies_between_products(node: ir.Node, facts: Facts) -> bool:
    """Whether products of two run-time tensors lead to `node`, and follow from it."""
    return follows_product(node, facts) and _reaches(node, _later, facts)


def follows_product(node: ir.Node, facts: Facts) -> bool:
    return _reaches(node, _earlier, facts)


def _earlier(node: ir.Node) -> Iterable[ir.Node]:
    return producers(operands(node))


def _later(node: ir.Node) -> Iterable[ir.Node]:
    return (reader for value in node.outputs for reader in readers(value))


def _reaches(start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]], facts: Facts) -> bool:
    """Whether `step` leads to a product of two run-time tensors, and through no linear layer."""

    def neighbours(node: ir.Node) -> Iterable[ir.Node]:
        is_linear_layer = kind(node) in operators.MIXING and not _mixes_heads(node, facts)
        return () if is_linear_layer or kind(node) in _ENDS else step(node)

    nodes = itertools.islice(walk([start], neighbours), _MOST_NODES)
    return any(
        kind(node) in operators.MIXING and not has_stored_operand(node, facts) for node in nodes
    )


def _mixes_heads(product: ir.Node, facts: Facts) -> bool:
    """Talking heads multiply scores of rank 4 with a small square matrix."""
    shapes = {
        value in facts.constants: facts.raw(value).shape or () for value in operands(product)[:2]
    }
    matrix = shapes.get(True, ())[:2]
    is_square = len(matrix) == 2 and matrix[0] == matrix[1]
    return len(shapes.get(False, ())) == 4 and is_square and sizes.at_most(matrix[0], _MOST_HEADS)
