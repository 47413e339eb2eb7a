"""What a pass is: a function that looks at a model, changes nothing, and proposes an edit."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import onnx_ir as ir

from onnx_sdpa_fuse.backends.backend import backend_for
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.facts.shape_rules import shape_slice
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, kind, only_describes, operand, opset_of
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.opset_limits import opset_objection
from onnx_sdpa_fuse.report.data import Finding
from onnx_sdpa_fuse.symbolic import sizes

_Answer = TypeVar("_Answer")


class Survey:
    """A model as it stands, with what is proven about it."""

    def __init__(self, model: ir.Model, options: Options) -> None:
        self.model, self.options = model, options
        self.backend = backend_for(options)
        self.opset: int = opset_of(model)
        self._opset_objections: dict[int, str] = {}
        self._answers: dict[object, object] = {}

    @functools.cached_property
    def facts(self) -> dict[ir.Graph, Facts]:
        return infer(self.model)

    def remembered(self, question: Callable[["Survey"], _Answer]) -> _Answer:
        """Passes that change nothing share a survey, and so need not search it twice."""
        if question not in self._answers:
            self._answers[question] = question(self)
        return cast(_Answer, self._answers[question])

    def opset_objection(self, wanted: int) -> str:
        """Why the model cannot have at least the opset `wanted`; empty if it can."""
        if wanted not in self._opset_objections:
            found = opset_objection(self.model, self.facts, self.backend, wanted)
            self._opset_objections[wanted] = found
        return self._opset_objections[wanted]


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
    if not proposal.only_prepares:
        _forget_stale_shapes(survey)
    edit.commit()
    return Survey(survey.model, survey.options)


def _forget_stale_shapes(survey: Survey) -> None:
    """onnxruntime would believe them, and hand their sizes to new nodes."""
    for graph, facts in survey.facts.items():
        for value in (each for node in graph if facts.is_live(node) for each in node.outputs):
            is_interface = graph is survey.model.graph and value.is_graph_output()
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


class Refusal(Exception):
    """Why something stays as it is: the node that stopped it, and a sentence for the user."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node
        self.reason = reason


def release(edit: Edit, survey: Survey, values: Iterable[ir.Value]) -> None:
    """Answer from facts the nodes that read only the shape or the type of `values`.

    They would keep those values alive, or wait for their replacements.
    """
    for value in values:
        for node in (
            each for each in value.consumers() if value.producer() and each.graph in survey.facts
        ):
            facts, builder = survey.facts[graph_of(node)], edit.builder(graph_of(node))
            if not (only_describes(node, value) and facts.is_live(node)):
                continue
            if kind(node) == "CastLike" and (dtype := facts.dtype(value)):
                edit.replace(node.outputs[0], builder.cast(operand(node), dtype))
            elif facts.has_shape(value):
                shape = shape_slice(node, facts)
                if all(each.source is not value for size in shape for each in sizes.symbols(size)):
                    edit.replace(node.outputs[0], builder.shape(shape))


def unproven(node: ir.Node, error: UnprovenError) -> Refusal:
    return Refusal(node, f"It is unproven: {error.reason}.")
