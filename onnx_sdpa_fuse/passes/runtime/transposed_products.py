"""Keep onnxruntime from joining a Transpose to a float16 MatMul in a way that crashes it.

On the CPU, 1.32 folds a Transpose of the first axis into the product even if the factors differ in
rank, and then dies as the model loads. An axis of size 1 in front hides the pair, at no cost:

    MatMul(Transpose(x, [1, 0, 2]), w)
    Squeeze(MatMul(Transpose(Unsqueeze(x, 0), [0, 2, 1, 3]), w), 0)
"""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.opsets import takes_axes_as_input
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands, produced_by
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, rule_pass


def part_transposed_products(analyses: Analyses) -> Proposal:
    products = (node for node in analyses.model.graph.all_nodes() if kind(node) == "MatMul")
    # Most models have no such pair, and are spared an inference.
    if not any(_batch_transpose(value) for node in products for value in operands(node)):
        return Proposal()
    return rule_pass([Rule("", ("MatMul",), _on_one_more_axis)], only_prepares=True)(analyses)


def _batch_transpose(value: ir.Value) -> ir.Node | None:
    """Return the Transpose that makes `value`, if it moves the first axis into the matrices."""
    node = produced_by(value, "Transpose")
    order = list(attribute(node, "perm", ())) if node else []
    is_folded = len(order) > 2 and order[:-2] == list(range(1, len(order) - 1))
    return node if is_folded and 0 in order[-2:] else None


def _on_one_more_axis(site: Site) -> Match | None:
    factors, facts = operands(site.node), site.facts
    if facts.dtype(site.result) not in HOST.widened or not any(map(_batch_transpose, factors)):
        return None
    ranks = [facts.rank(each) for each in factors]
    if ranks[0] == ranks[1]:
        return None
    grows = _batch_transpose(factors[ranks.index(max(ranks))]) is not None

    def emit(builder: Builder) -> list[ir.Value]:
        product = builder.op("MatMul", *(_widened(builder, each) for each in factors))
        return [_at_first_axis(builder, "Squeeze", product) if grows else product]

    return Match("", "", [site.result], emit)


def _widened(builder: Builder, factor: ir.Value) -> ir.Value:
    transpose = _batch_transpose(factor)
    if transpose is None:
        return factor
    order = (0, *(axis + 1 for axis in attribute(transpose, "perm")))
    source = _at_first_axis(builder, "Unsqueeze", operand(transpose))
    return builder.op("Transpose", source, perm=order)


def _at_first_axis(builder: Builder, op_type: str, value: ir.Value) -> ir.Value:
    if takes_axes_as_input(op_type, builder.opset):
        return builder.op(op_type, value, builder.shape((0,)))
    return builder.op(op_type, value, axes=(0,))
