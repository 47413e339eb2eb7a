"""What a pass is: a function that looks at a model, changes nothing, and proposes an edit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.facts.shape_rules import shape_slice
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, kind, only_describes
from onnx_sdpa_fuse.report.data import Finding
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes


@dataclass(frozen=True)
class Proposal:
    findings: Sequence[Finding] = ()
    # Adds the new nodes to an edit. None if the model is to stay as it is.
    emit: Callable[[Edit], None] | None = None
    opset: int = 1
    # What the new nodes need of the runtime besides their operators; see `releases.py`.
    features: frozenset[str] = frozenset()
    # An edit that only lets later passes see more is undone if none of them changes the model.
    only_prepares: bool = False
    # Whether the result takes sizes on which the original fails. No fact then carries over.
    accepts_more: bool = False


Pass: TypeAlias = Callable[[Analyses], Proposal]


def commit(analyses: Analyses, proposal: Proposal) -> Analyses:
    """Carry out `proposal`, and return the analyses of the result."""
    if proposal.emit is None:
        return analyses
    edit = Edit(analyses.model, max(analyses.opset, proposal.opset))
    proposal.emit(edit)
    if not proposal.only_prepares:
        _forget_stale_shapes(analyses)
    analyses.note_assumptions()
    edit.commit()
    return analyses.after_edit(keeps_facts=not proposal.accepts_more)


def _forget_stale_shapes(analyses: Analyses) -> None:
    """onnxruntime would believe them, and hand their sizes to new nodes."""
    for graph, facts in analyses.facts.items():
        for value in (each for node in graph if facts.is_live(node) for each in node.outputs):
            is_interface = graph is analyses.model.graph and value.is_graph_output()
            if (
                value.shape is not None
                and not is_interface
                and _is_stale(value.shape, value, facts)
            ):
                value.shape = None


def _is_stale(declared: ir.Shape, value: ir.Value, facts: Facts) -> bool:
    if not facts.has_shape(value) or facts.rank(value) != len(declared):
        return True
    pairs = zip(declared, facts.shape(value), strict=True)
    return any(isinstance(dim, int) and dim != size for dim, size in pairs)


def fold_shape_readers(edit: Edit, analyses: Analyses, values: Iterable[ir.Value]) -> None:
    """Answer from facts the nodes that read only the shape or the type of `values`.

    They would keep those values alive, or wait for their replacements.
    """
    for value in values:
        for node in (
            each for each in value.consumers() if value.producer() and each.graph in analyses.facts
        ):
            facts, builder = analyses.facts[graph_of(node)], edit.builder(graph_of(node))
            if not (only_describes(node, value) and facts.is_live(node)):
                continue
            if kind(node) == "CastLike" and (dtype := facts.dtype(value)):
                edit.make_cast(node, dtype)
            elif facts.has_shape(value):
                shape = shape_slice(node, facts)
                if all(each.source is not value for size in shape for each in sizes.symbols(size)):
                    edit.replace(node.outputs[0], builder.shape(shape))
