"""Declare the types of what onnxruntime's own operators give.

onnx infers nothing past such an operator, and a quantiser fails on a layer of unknown type.
"""

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, is_new, is_used
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def declare_types(analyses: Analyses) -> Proposal:
    types: dict[ir.Value, ir.DataType] = {}
    for node in filter(_hides_its_types, analyses.nodes):
        for value in (each for each in node.outputs if each.type is None and is_used(each)):
            facts = analyses.facts.get(graph_of(node))
            if facts and (dtype := facts.dtype(value)):
                types[value] = dtype

    def emit(edit: Edit) -> None:
        for value, dtype in types.items():
            edit.declare(value, dtype)

    return Proposal(emit=emit if types else None, only_prepares=True)


def _hides_its_types(node: ir.Node) -> bool:
    return is_new(node) and not onnx.defs.has(node.op_type, node.domain)
