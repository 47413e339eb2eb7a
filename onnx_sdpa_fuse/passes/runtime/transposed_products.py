"""Keep onnxruntime from joining a Transpose to a MatMul in a way that crashes it.

1.32 starts to fold a Transpose of the first axis, and a Cast after it, into the product. If it then
finds that the factors may differ in rank, it dies as the model loads. On the CPU, it puts such a
Cast before a float16 product itself. A fence that moves no data hides the pair:

    MatMul(Transpose(x, [1, 0, 2]), w)
    MatMul(Squeeze(Unsqueeze(Transpose(x, [1, 0, 2]), 0), 0), w)
"""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import attribute, graph_of, kind, operand, operands
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_PRODUCTS = ("MatMul", "com.microsoft.FusedMatMul")
# onnxruntime may drop these, fold them into the product, or move a Transpose past them.
_PASSED = operators.POINTWISE | {"Transpose", "Dropout", "Expand", "Slice"}
_ARITHMETIC = ("Mul", "Div", "Add", "Sub")


def part_transposed_products(analyses: Analyses) -> Proposal:
    moved = [node.outputs[0] for node in analyses.nodes if _moves_the_first_axis(node)]
    if not moved:  # Most models are spared an inference.
        return Proposal()
    facts = analyses.main_facts
    transposed = list(walk(moved, lambda value: _following(value, facts)))
    casts = (e for e in transposed if kind(e.producer()) in operators.CASTS)
    after_casts = set(walk(casts, lambda value: _following(value, facts)))
    factors = [
        (node, index)
        for value in transposed
        if value in after_casts or facts.dtype(value) in HOST.widened
        for node, index in value.uses()
        if kind(node) in _PRODUCTS and not _has_ranks_alike(node, facts)
    ]

    def emit(edit: Edit) -> None:
        for node, index in factors:
            builder = edit.builder(graph_of(node))
            wider = builder.along("Unsqueeze", operand(node, index), 0)
            edit.replace_input(node, index, builder.along("Squeeze", wider, 0))

    return Proposal(emit=emit if factors else None, only_prepares=True)


def _moves_the_first_axis(node: ir.Node) -> bool:
    order = attribute(node, "perm", []) if kind(node) == "Transpose" else []
    return len(order) > 2 and order[0] != 0


def _following(value: ir.Value, facts: Facts) -> Iterator[ir.Value]:
    """Yield the results that onnxruntime may still find to be `value`, but for a Cast."""
    for node, index in value.uses():
        is_by_scalar = kind(node) in _ARITHMETIC and any(
            facts.number(each) is not None for each in operands(node)
        )
        if is_by_scalar or (kind(node) in _PASSED and index == 0):
            yield node.outputs[0]


def _has_ranks_alike(product: ir.Node, facts: Facts) -> bool:
    factors = operands(product)
    return all(map(facts.has_shape, factors)) and len(set(map(facts.rank, factors))) == 1
