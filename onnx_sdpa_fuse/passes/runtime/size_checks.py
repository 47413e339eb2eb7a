"""Make a run fail if it breaks an equality of sizes that other passes have assumed."""

from collections.abc import Container

import onnx_ir as ir

from onnx_sdpa_fuse import operators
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
            if read := _first_read(graph, live):
                builder, value = edit.builder(graph), operand(*read)
                # Another tool would drop a check that no output needs. A Reshape moves no data.
                shape = builder.op("Add", builder.op("Shape", value), emit_check(builder, pairs))
                checked = builder.op("Reshape", value, shape)
                checked.type, checked.shape = value.type, value.shape
                edit.replace_input(*read, checked)

    names = {dimension_name(*each) for pairs in assumed.values() for _, each in pairs} - {"?"}
    findings = [
        Assumption(f"Inputs that meet in a dimension '{name}' agree in it. Else the run fails.")
        for name in sorted(names)
    ]
    return Proposal(findings, emit if assumed else None, only_prepares=True)


def _first_read(graph: ir.Graph, live: Container[ir.Node]) -> tuple[ir.Node, int] | None:
    """Return the input of a node that is best passed through a Reshape."""
    uses = (
        (node, index)
        for node in filter(live.__contains__, graph)
        for index, value in enumerate(node.inputs)
        if value is not None and not isinstance(value.type, ir.SequenceType | ir.OptionalType)
    )

    def drawbacks(use: tuple[ir.Node, int]) -> tuple[bool, ...]:
        """Stored tensors and settings should stay constant, and a cache recognisable.

        A Loop's condition is declared a scalar, but older releases pass it as a vector. onnxruntime
        joins Reshapes that follow each other, which drops the check or fails to load.
        """
        return (
            stored_tensor(operand(*use)) is not None,
            operand(*use).shape == ir.Shape(()),
            not operators.RESHAPES.isdisjoint(map(kind, (use[0], operand(*use).producer()))),
            role_of(*use) not in ("data", "indices", "condition", "query", "size"),
            kind(use[0]) in ("Concat", "ScatterND", "TensorScatter"),
            not operand(*use).is_graph_input(),
        )

    return min(uses, key=drawbacks, default=None)
