"""Keep a bfloat16 model running on the CPU, which has hardly any bfloat16 kernels.

A model that widens its values before it computes with them runs there. A fused node that reads
the narrow values would not, so it gets Casts around it.
"""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.host import host_lacks_type
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    graph_of,
    is_used,
    kind,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def widen_for_the_host(analyses: Analyses) -> Proposal:
    facts = analyses.main_facts
    nodes = [node for node in analyses.model.graph.all_nodes() if host_lacks_type(node, facts)]

    def emit(edit: Edit) -> None:
        for node in nodes:
            _widen(node, facts, edit)

    return Proposal(emit=emit if nodes else None)


def _widen(node: ir.Node, facts: Facts, edit: Edit) -> None:
    builder = edit.builder(graph_of(node))
    inputs = [
        builder.cast(value, FLOAT) if value and facts.dtype(value) in NARROW_TYPES else value
        for value in node.inputs
    ]
    wanted = tuple(bool(value.name) for value in node.outputs)
    results = builder.results(kind(node), *inputs, outputs=wanted, **settings_of(node))
    for old, new in zip(node.outputs, results, strict=True):
        dtype = facts.dtype(old)
        if is_used(old):
            edit.replace(old, builder.cast(new, dtype) if dtype and dtype in NARROW_TYPES else new)
