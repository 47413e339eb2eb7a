"""The nodes that build an attention bias, on a device that binds a large tensor in pieces.

Not every kernel follows the pieces, and one that does not gives wrong numbers. A Where is respelled
with kernels that do. Any other node fails the run if its result is too large.
"""

import math

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    element_sources,
    graph_of,
    inputs_with_role,
    is_new,
    kind,
    operands,
    producers,
)
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.symbolic import sizes

_OVER_KEYS = ("ReduceSum", "ReduceMax")  # These tell whether a query sees any key.
# Their kernels were run on a tensor in pieces. Those of Where, Pad and Softmax were wrong.
_FOLLOW_THE_PIECES = {
    *("Add", "Sub", "Mul", "Div", "Min", "Max", "Pow", "And", "Cast", "Identity"),
    *("Abs", "Neg", "Sqrt", "Not", "Log", "Exp", "Sin", "Cos", "Tanh", "Sigmoid", "Floor", "Relu"),
    *("Expand", "Slice", "Concat", "Gather", "Transpose", "Tile", "Trilu", "MatMul"),
    *_OVER_KEYS,
    *operators.COMPARISONS,
    *operators.RESHAPES,
}


def misreading_nodes(analyses: Analyses) -> list[ir.Node]:
    """Return the nodes before the biases of new attention that a long input could make wrong."""
    device = analyses.backend.device
    if device.largest_binding is None:
        return []
    facts = analyses.main_facts

    def earlier(value: ir.Value) -> list[ir.Value]:
        return [] if kind(value.producer()) in operators.MIXING else element_sources(value)

    new = list(filter(is_new, analyses.nodes))
    biases = [value for node in new for value in inputs_with_role(node, "attention_bias")]
    biases += [node.outputs[0] for node in new if kind(node) in _OVER_KEYS and biases]
    return [
        node
        for node in dict.fromkeys(producers(walk(biases, earlier)))
        if kind(node) not in _FOLLOW_THE_PIECES
        if device.provider.runs(kind(node), facts.dtype(node.outputs[0]), analyses.opset)
        if _may_exceed(node.outputs[0], facts, device.largest_binding)
    ]


def _may_exceed(value: ir.Value, facts: Facts, limit: int) -> bool:
    """Only a tensor with an axis for the queries and one for the keys grows that much."""
    dtype = facts.dtype(value)
    if dtype is None or value in facts.constants:
        return False
    if not facts.has_shape(value):
        return True
    shape = facts.shape(value)
    is_square = len(shape) > 1 and 1 not in shape[-2:]
    return is_square and not sizes.at_most(sizes.product(shape) * dtype.bitwidth, 8 * limit)


def make_safe(node: ir.Node, analyses: Analyses, edit: Edit) -> None:
    builder, result = edit.builder(graph_of(node)), node.outputs[0]
    dtype, limit = analyses.main_facts.dtype(result), analyses.backend.device.largest_binding
    assert dtype is not None and limit is not None
    if kind(node) == "Where" and dtype in PRECISIONS:
        edit.replace(result, _chosen(builder, node, dtype))
        return
    readers = result.consumers()
    count = builder.op("ReduceProd", builder.op("Shape", result))
    most = builder.constant(limit * 8 // dtype.bitwidth + 1, INT64)
    excess = builder.op("Div", count, most)
    checked = parts.failing_on_excess(builder, result, {parts.TOO_LARGE: excess})
    edit.insert_after(result, checked, readers)


def _chosen(builder: Builder, where: ir.Node, dtype: ir.DataType) -> ir.Value:
    """The branch that is not chosen is pushed down to minus infinity."""
    condition, first, second = operands(where)
    signs = builder.op("Sub", builder.cast(condition, dtype), builder.constant(0.5, dtype))
    ceiling = builder.op("Mul", signs, builder.constant(math.inf, dtype))
    others = builder.op("Min", second, builder.op("Neg", ceiling))
    return builder.op("Max", builder.op("Min", first, ceiling), others)
