"""What a pass is: a function that looks at a model, changes nothing, and proposes an edit."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.backends.backend import backend_for
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.facts.shape_rules import shape_slice
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, kind
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.report.data import Finding
from onnx_sdpa_fuse.symbolic import sizes


class Survey:
    """A model as it stands, with what is proven about it."""

    def __init__(self, model: ir.Model, options: Options) -> None:
        self.model, self.options = model, options
        self.backend = backend_for(options)
        self.opset: int = model.opset_imports.get("", 1)

    @functools.cached_property
    def facts(self) -> dict[ir.Graph, Facts]:
        return infer(self.model)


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


Pass: TypeAlias = Callable[[Survey], Proposal]


def commit(survey: Survey, proposal: Proposal) -> Survey:
    """Carry out `proposal`, and survey the result."""
    if proposal.emit is None:
        return survey
    edit = Edit(survey.model, max(survey.opset, proposal.opset))
    proposal.emit(edit)
    edit.commit()
    return Survey(survey.model, survey.options)


class Refusal(Exception):
    """Why something stays as it is: the node that stopped it, and a sentence for the user."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node
        self.reason = reason


def release_shapes(edit: Edit, survey: Survey, values: Iterable[ir.Value]) -> None:
    """Answer Shape nodes from facts: they would keep `values` alive, or wait for their heirs."""
    for value in values:
        for node in value.consumers() if value.producer() else ():
            if kind(node) != "Shape" or node.graph is not value.graph:
                continue
            shape = shape_slice(node, survey.facts[graph_of(node)])
            if all(symbol.source is not value for size in shape for symbol in sizes.symbols(size)):
                edit.replace(node.outputs[0], edit.builder(graph_of(node)).shape(shape))


def unproven(node: ir.Node, error: UnprovenError) -> Refusal:
    return Refusal(node, f"It is unproven: {error.reason}.")
