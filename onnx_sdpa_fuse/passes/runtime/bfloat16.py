"""Keep a bfloat16 model running on the CPU, which has hardly any bfloat16 kernels.

A model that widens its values before it computes with them runs there. A fused node that reads
the narrow values would not, so it gets Casts around it.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    element_inputs,
    graph_of,
    is_used,
    kind,
    operands,
    record_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_BFLOAT16 = ir.DataType.BFLOAT16


class CpuKernels:
    """Two passes: `note_original` goes before all rewrites, and `restore` after them."""

    def __init__(self) -> None:
        self._needs_keeping = False

    def note_original(self, analyses: Analyses) -> Proposal:
        facts, nodes = analyses.main_facts, list(analyses.model.graph.all_nodes())
        has_bfloat16 = any(facts.dtype(v) == _BFLOAT16 for node in nodes for v in operands(node))
        ran_on_cpu = has_bfloat16 and not any(_lacks_kernel(node, facts) for node in nodes)
        self._needs_keeping = ran_on_cpu and analyses.backend.is_onnxruntime
        return Proposal()

    def restore(self, analyses: Analyses) -> Proposal:
        if not self._needs_keeping:
            return Proposal()
        facts = analyses.main_facts
        nodes = [node for node in analyses.model.graph.all_nodes() if _lacks_kernel(node, facts)]

        def emit(edit: Edit) -> None:
            for node in nodes:
                _widen(node, facts, edit)

        return Proposal(emit=emit if nodes else None)


def _lacks_kernel(node: ir.Node, facts: Facts) -> bool:
    is_narrow = any(facts.dtype(value) == _BFLOAT16 for value in element_inputs(node))
    only_moves = kind(node) in operators.COPYING - {"Expand"} or queries.subgraphs(node)
    return is_narrow and not only_moves and _BFLOAT16 not in record_of(node).cpu


def _widen(node: ir.Node, facts: Facts, edit: Edit) -> None:
    builder = edit.builder(graph_of(node))
    inputs = [
        builder.cast(value, FLOAT) if value and facts.dtype(value) == _BFLOAT16 else value
        for value in node.inputs
    ]
    settings = {name: attribute(node, name) for name in node.attributes}
    wanted = tuple(bool(value.name) for value in node.outputs)
    results = builder.results(kind(node), *inputs, outputs=wanted, **settings)
    for old, new in zip(node.outputs, results, strict=True):
        if is_used(old):
            edit.replace(
                old, builder.cast(new, _BFLOAT16) if facts.dtype(old) == _BFLOAT16 else new
            )
