"""Let onnxruntime free the presents of GroupQueryAttention in a model without a cache.

CUDA demands those outputs, and onnxruntime keeps an output that no node reads until the run ends.
So each such node takes its number of keys from the presents of the one before it.
"""

import itertools
from collections import defaultdict

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    graph_of,
    input_with_role,
    inputs_with_role,
    is_new,
    is_used,
    kind,
    record_of,
)
from onnx_sdpa_fuse.graph.tensors import INT32
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def free_unread_presents(analyses: Analyses) -> Proposal:
    alike: dict[object, list[ir.Node]] = defaultdict(list)
    for node in filter(_has_unread_presents, analyses.model.graph.all_nodes()):
        alike[graph_of(node), *inputs_with_role(node, "size")].append(node)
    pairs = [pair for nodes in alike.values() for pair in itertools.pairwise(nodes)]

    def emit(edit: Edit) -> None:
        for earlier, later in pairs:
            builder = edit.builder(graph_of(later))
            key, value = earlier.outputs[1:]
            # A static Shape is folded as the model loads, but a Size never is.
            zero = builder.op("Sub", builder.op("Size", key), builder.op("Size", value))
            keys = builder.op("Gather", builder.op("Shape", key), builder.scalar(2))
            keys = builder.op("Add", keys, zero)
            index = record_of(later).inputs.index("size")
            edit.replace_input(later, index, builder.cast(keys, INT32))

    return Proposal(emit=emit if pairs else None, only_prepares=True)


def _has_unread_presents(node: ir.Node) -> bool:
    if kind(node) != operators.GROUP_QUERY or not is_new(node):
        return False
    return input_with_role(node, "past_key") is None and not any(map(is_used, node.outputs[1:]))
