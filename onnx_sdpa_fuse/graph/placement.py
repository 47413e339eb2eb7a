"""When and where onnxruntime computes the nodes of a graph."""

from collections.abc import Callable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import kind, record_of


def is_computed_at_load(node: ir.Node, is_constant: Callable[[ir.Value], bool]) -> bool:
    """Whether `node` gives the same result in every run, so that onnxruntime can fold it."""
    if node.domain or node.op_type in operators.RANDOM or node.op_type == "Dropout":
        return False
    return not queries.subgraphs(node) and all(map(is_constant, queries.operands(node)))


def reads_on_host(node: ir.Node, index: int) -> bool:
    """Whether the CUDA kernel of `node` reads this input on the host."""
    return queries.role_of(node, index) == "size"


class Placement:
    """The nodes of a sorted graph that onnxruntime folds, and those that only work on sizes."""

    def __init__(self, graph: ir.Graph) -> None:
        self.constants: set[ir.Node] = set()
        self.sizes: set[ir.Node] = set()
        for node in graph:
            if is_computed_at_load(node, self.is_constant):
                self.constants.add(node)
            elif kind(node) in ("Shape", "Size") or self._is_arithmetic_on_sizes(node):
                self.sizes.add(node)

    def is_constant(self, value: ir.Value) -> bool:
        return value.is_initializer() or value.producer() in self.constants

    def _is_arithmetic_on_sizes(self, node: ir.Node) -> bool:
        return record_of(node).computes_sizes and all(
            self.is_constant(value) or value.producer() in self.sizes
            for value in queries.operands(node)
        )
