"""Make a run fail if it breaks an equality of sizes that other passes have assumed."""

import itertools
from collections.abc import Container, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.facts.empty_axes import dimension_name
from onnx_sdpa_fuse.facts.namesakes import emit_check
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, operand, role_of
from onnx_sdpa_fuse.graph.tensors import stored_tensor
from onnx_sdpa_fuse.report.data import Assumption
from onnx_sdpa_fuse.rewriting import assumptions
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def check_assumed_sizes(analyses: Analyses) -> Proposal:
    model = analyses.model
    graphs = (graph for graph, _ in queries.all_graphs(model.graph))
    assumed = {graph: pairs for graph in graphs if (pairs := assumptions.noted(graph, model))}

    def emit(edit: Edit) -> None:
        live = queries.ancestors(model.graph.outputs)
        for graph, pairs in assumed.items():
            for node, index in itertools.islice(_first_reads(graph, live), 1):
                builder, value = edit.builder(graph), operand(node, index)
                # Another tool would drop a check that no output needs. A Reshape moves no data.
                shape = builder.op("Add", builder.op("Shape", value), emit_check(builder, pairs))
                checked = builder.op("Reshape", value, shape)
                checked.type, checked.shape = value.type, value.shape
                edit.replace_input(node, index, checked)

    names = {dimension_name(*each) for pairs in assumed.values() for _, each in pairs} - {"?"}
    findings = [
        Assumption(f"Inputs that meet in a dimension '{name}' agree in it. Else the run fails.")
        for name in sorted(names)
    ]
    return Proposal(findings, emit if assumed else None, only_prepares=True)


def _first_reads(graph: ir.Graph, live: Container[ir.Node]) -> Iterator[tuple[ir.Node, int]]:
    """Yield the inputs of nodes that can pass through a Reshape, those of the model first."""
    uses = [
        (node, index)
        for node in filter(live.__contains__, graph)
        for index, value in enumerate(node.inputs)
        if value is not None and stored_tensor(value) is None
        if role_of(node, index) in ("data", "indices", "condition", "query", "size")
        if not isinstance(value.type, ir.SequenceType | ir.OptionalType)
    ]

    def precedence(use: tuple[ir.Node, int]) -> tuple[bool, bool]:
        """A Concat or a scatter may read a cache, which must stay recognisable."""
        is_write = kind(use[0]) in ("Concat", "ScatterND", "TensorScatter")
        return is_write, not operand(*use).is_graph_input()

    return iter(sorted(uses, key=precedence))
