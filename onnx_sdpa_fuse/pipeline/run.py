"""Run the stages. Each is decided, then committed, and all feed one report."""

import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Iterator
from typing import TypeVar

import onnx_ir as ir

from onnx_sdpa_fuse.backends import releases
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.host import only_stores_scarce_types
from onnx_sdpa_fuse.check.calibration.trial import OriginalFile, Trials
from onnx_sdpa_fuse.check.equivalents import missing_operators
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import queries, validation
from onnx_sdpa_fuse.graph.copies import copy_of, restore
from onnx_sdpa_fuse.graph.queries import opset_of
from onnx_sdpa_fuse.operators.records import OLDEST
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.pipeline.table import stages_after
from onnx_sdpa_fuse.report.data import (
    Assumption,
    Conversion,
    Declined,
    Detail,
    FusedBlock,
    Kept,
    LeftLayer,
    NearMiss,
    NextStep,
    NoEffect,
    Rewrite,
    Unfused,
)
from onnx_sdpa_fuse.report.report import Report
from onnx_sdpa_fuse.report.stamp import stamp
from onnx_sdpa_fuse.rewriting import assumptions
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal, commit
from onnx_sdpa_fuse.rewriting.stages import Stage
from onnx_sdpa_fuse.symbolic import sizes

logger = logging.getLogger(__name__)
_Entry = TypeVar("_Entry")


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A graph is many small objects that stay alive. Scanning them again takes a sixth of a run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        sizes.forget_proofs()
        if was_enabled:
            gc.enable()


def run_stages(
    model: ir.Model, options: Options, file: OriginalFile | None = None
) -> tuple[Report, bool]:
    """Rewrite `model` in place. Returns the report, and whether the model changed."""
    validation.validate(model)
    validation.sort(model.graph)
    original = copy_of(model) if options.float16 or options.fast else model
    with _without_garbage_collection(), Trials(original, options, file) as trials:
        while (outcome := _attempt(model, options, trials)) is None:
            restore(model, copy_of(original))
        report, is_changed = outcome
        if not report.float16 and (problem := trials.failure_to_run(model)):
            restore(model, original)
            raise FuseError(f"a bug in this tool spoiled the result: {problem}")
    assumptions.forget(model)
    for node in queries.all_nodes(model):
        queries.mark_new(node, is_new=False)
    logger.debug("%s", report)
    return report, is_changed


def _attempt(model: ir.Model, options: Options, trials: Trials) -> tuple[Report, bool] | None:
    """Run every stage once. Returns None if the trial of float16 calls for converting less."""
    analyses = Analyses(model, options)
    analyses.must_stay_on_the_host = analyses.backend.is_onnxruntime and only_stores_scarce_types(
        model
    )
    proposals, result = _commit_all(analyses, stages_after(trials))
    report = _report(analyses, result, proposals)
    if is_changed := any(each.emit for each in proposals):
        stamp(model, options)
    if report.float16:
        if (trial := trials.judge(model)).problem:
            return None
        conversion = dataclasses.replace(
            report.float16,
            largest_error=trial.error,
            lowest_cosine=trial.cosine,
            pinned_choices=trial.pinned_choices,
            provider=trial.provider,
        )
        report = dataclasses.replace(report, float16=conversion)
    return report, is_changed


def _commit_all(analyses: Analyses, stages: list[Stage]) -> tuple[list[Proposal], Analyses]:
    """Return the proposals that stand, and the analyses of the result.

    The model is put back after an error, or mere preparation.
    """
    model, options = analyses.model, analyses.options
    may_fail = options.float16 or options.fast or options.shared_cache or analyses.backend.release
    proposals: list[Proposal] = []
    backup, is_changed = None, False
    holds = functools.cache(lambda condition: condition(analyses))
    try:
        for stage in stages:
            proposal = stage.decide(analyses) if holds(stage.when) else Proposal()
            proposals.append(proposal)
            is_changed = is_changed or bool(proposal.emit and not proposal.only_prepares)
            if proposal.emit and (may_fail or not is_changed) and backup is None:
                backup = copy_of(model)
            analyses = commit(analyses, proposal)
    except FuseError:
        if backup is not None:
            restore(model, backup)
        raise
    if is_changed:
        _check_result(model)
        return proposals, analyses
    if backup is not None:
        restore(model, backup)
    standing = [_near_misses_of(each) if each.only_prepares else each for each in proposals]
    return standing, analyses if backup is None else Analyses(model, options)


def _near_misses_of(undone: Proposal) -> Proposal:
    return Proposal([each for each in undone.findings if isinstance(each, NearMiss | LeftLayer)])


def _check_result(model: ir.Model) -> None:
    try:
        validation.validate(model)
    except FuseError as error:
        raise FuseError(f"a bug in this tool spoiled the result: {error}") from error


def _report(before: Analyses, after: Analyses, proposals: list[Proposal]) -> Report:
    def entries(of_type: type[_Entry]) -> tuple[_Entry, ...]:
        findings = (each for proposal in proposals for each in proposal.findings)
        return tuple(each for each in findings if type(each) is of_type)

    model = before.model
    features = [feature for proposal in proposals for feature in proposal.features]
    first = before.backend.device.provider.first_release or OLDEST
    is_rewritten = any((entries(FusedBlock), entries(Rewrite)))
    names = {block.name for block in entries(FusedBlock)}  # Later passes see their nodes.
    used = {queries.kind(node) for node in queries.all_nodes(model)}
    needs = before.backend.device.needs_newer
    newer = (f"{name} needs {needs[name]}. An older GPU fails." for name in needs if name in used)
    return Report(
        fused=entries(FusedBlock),
        unfused=entries(Unfused),
        kept=tuple(each for each in entries(Kept) if each.name.rpartition("/")[0] not in names),
        opset_before=before.opset,
        opset_after=opset_of(model),
        oldest_onnxruntime=str(max(first, *releases.needs(model, features).values()))
        if is_rewritten
        else None,
        notes=tuple(dict.fromkeys((*entries(str), *newer, *entries(NoEffect), *entries(Detail)))),
        assumptions=tuple(dict.fromkeys(entries(Assumption))),
        next_step=next(iter(entries(NextStep)), None),
        cuda_operators=tuple(missing_operators(model, HOST)),
        rewrites=entries(Rewrite),
        declined=entries(Declined),
        left_layers=entries(LeftLayer),
        near_misses=entries(NearMiss),
        float16=next(iter(entries(Conversion)), None),
        cuda_graph_blocker=after.capture_blocker(after.backend.checked_on),
        options=before.options.chosen(),
        domains=tuple(sorted({node.domain or "ai.onnx" for node in queries.all_nodes(model)})),
    )
