"""The passes in their order. Each is decided, then committed, and all feed one report."""

import logging
from typing import TypeVar

import onnx_ir as ir

from onnx_sdpa_fuse.backends.releases import oldest_release
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import queries, validation
from onnx_sdpa_fuse.graph.copies import copy_of, restore
from onnx_sdpa_fuse.graph.queries import opset_of
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes import expose
from onnx_sdpa_fuse.passes.attention.fuse import fuse_attention
from onnx_sdpa_fuse.passes.attention.respelling import respell_softmax
from onnx_sdpa_fuse.passes.base import Pass, Proposal, Survey, commit
from onnx_sdpa_fuse.report.data import Declined, FusedBlock, Kept, Rewrite, Unfused
from onnx_sdpa_fuse.report.report import Report

logger = logging.getLogger(__name__)
_Entry = TypeVar("_Entry")


def _passes() -> list[Pass]:
    return [expose.inline_functions, expose.spell_out_sdpa, respell_softmax, fuse_attention]


def run(model: ir.Model, options: Options) -> tuple[Report, bool]:
    """Rewrite `model` in place. Returns the report, and whether the model changed."""
    validation.validate(model)
    validation.sort(model.graph)
    survey = first = Survey(model, options)
    proposals: list[Proposal] = []
    backup = None
    for decide in _passes():
        proposals.append(proposal := decide(survey))
        if proposal.emit and proposal.only_prepares and backup is None:
            backup = copy_of(model)
        survey = commit(survey, proposal)
    is_changed = any(each.emit and not each.only_prepares for each in proposals)
    if is_changed:
        _check_result(model)
    elif backup is not None:
        restore(model, backup)
        proposals = [each for each in proposals if not each.only_prepares]
    report = _report(model, proposals, first.opset)
    logger.debug("%s", report)
    return report, is_changed


def _check_result(model: ir.Model) -> None:
    try:
        validation.validate(model)
    except FuseError as error:
        raise FuseError(f"a bug in this tool spoiled the result: {error}") from error


def _report(model: ir.Model, proposals: list[Proposal], opset_before: int) -> Report:
    def entries(of_type: type[_Entry]) -> tuple[_Entry, ...]:
        findings = (each for proposal in proposals for each in proposal.findings)
        return tuple(each for each in findings if type(each) is of_type)

    features = (feature for proposal in proposals for feature in proposal.features)
    is_rewritten = any((entries(FusedBlock), entries(Rewrite)))
    return Report(
        fused=entries(FusedBlock),
        unfused=entries(Unfused),
        kept=entries(Kept),
        opset_before=opset_before,
        opset_after=opset_of(model),
        oldest_onnxruntime=str(oldest_release(model, features)) if is_rewritten else None,
        notes=tuple(dict.fromkeys(entries(str))),
        rewrites=entries(Rewrite),
        declined=entries(Declined),
        domains=tuple(sorted({node.domain or "ai.onnx" for node in queries.all_nodes(model)})),
    )
