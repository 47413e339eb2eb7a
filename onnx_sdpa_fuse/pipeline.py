"""The passes in their order. Each is decided, then committed, and all feed one report."""

import contextlib
import functools
import gc
import logging
from collections.abc import Iterator
from typing import TypeVar

import onnx_ir as ir

from onnx_sdpa_fuse.backends import releases
from onnx_sdpa_fuse.backends.cuda_graphs import capture_blocker
from onnx_sdpa_fuse.check.calibration.ranges import Ranges
from onnx_sdpa_fuse.check.equivalents import cuda_operators
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import queries, validation
from onnx_sdpa_fuse.graph.copies import copy_of, restore
from onnx_sdpa_fuse.graph.queries import opset_of
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes import expose
from onnx_sdpa_fuse.passes.attention.fuse import fuse_attention
from onnx_sdpa_fuse.passes.cache.share import count_positions_from_the_past, share_cache
from onnx_sdpa_fuse.passes.feeders.stages import (
    fuse_feeders,
    join_projections,
    respell_repeats,
    tidy_feeders,
)
from onnx_sdpa_fuse.passes.layers import stages
from onnx_sdpa_fuse.passes.layers.images import stages as images
from onnx_sdpa_fuse.passes.padding.skip import skip_padding
from onnx_sdpa_fuse.passes.plain.types import declare_types
from onnx_sdpa_fuse.passes.plain.weights import store_weights
from onnx_sdpa_fuse.passes.precision.convert import convert_to_float16, has_layers_to_convert
from onnx_sdpa_fuse.passes.respelling import respell_softmax
from onnx_sdpa_fuse.passes.runtime.bfloat16 import CpuKernels
from onnx_sdpa_fuse.passes.runtime.fit import fit_runtime
from onnx_sdpa_fuse.passes.runtime.presents import free_unread_presents
from onnx_sdpa_fuse.passes.runtime.transposed_products import part_transposed_products
from onnx_sdpa_fuse.report.data import (
    Conversion,
    Declined,
    Detail,
    FusedBlock,
    Kept,
    NearMiss,
    NextStep,
    NoEffect,
    Rewrite,
    Unfused,
)
from onnx_sdpa_fuse.report.report import Report
from onnx_sdpa_fuse.report.stamp import stamp
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Pass, Proposal, commit
from onnx_sdpa_fuse.symbolic import sizes

logger = logging.getLogger(__name__)
_Entry = TypeVar("_Entry")


def _passes(start: Analyses) -> Iterator[Pass]:
    """Yield each pass once those before it have changed the model."""
    model, options, backend = start.model, start.options, start.backend
    layers = options.fuses_layers
    is_whole = any((options.float16, layers, options.skip_padding, options.shared_cache))
    cpu_kernels = CpuKernels()
    yield functools.partial(expose.inline_functions, always=is_whole)
    yield from (expose.spell_out_sdpa, cpu_kernels.note_original, respell_softmax, respell_repeats)
    if layers:
        yield from (stages.drop_idle_nodes, stages.fuse_idioms)
    if start.is_for_cuda_alone:
        yield stages.rearrange_weights
    if options.float16 or (options.fast and backend.gains_from_float16):
        yield from (_prepare_for_float16, store_weights)
        yield functools.partial(convert_to_float16, calibrate=Ranges)
    if start.is_for_cuda_alone and not start.has_joined_layers and images.has_images(model):
        yield from images.PASSES
    yield from (fuse_feeders, tidy_feeders)
    if layers or options.shared_cache:
        yield join_projections
    if layers:
        yield stages.join_neighbours
    if options.skip_padding:
        yield skip_padding
    if options.shared_cache:
        yield from (count_positions_from_the_past, share_cache)
    yield fuse_attention
    if layers and options.shared_cache:  # The new positions have shapes that prove more.
        yield stages.join_neighbours
    if start.is_for_cuda_alone:
        yield stages.join_on_cuda
    if layers or options.shared_cache:
        yield stages.fold_shapes
    if start.is_for_cuda_alone:
        yield free_unread_presents
    yield from (cpu_kernels.restore, part_transposed_products)
    yield from (declare_types, store_weights, fit_runtime)


def _prepare_for_float16(analyses: Analyses) -> Proposal:
    return stages.before_float16(analyses) if has_layers_to_convert(analyses) else Proposal()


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


def run(model: ir.Model, options: Options) -> tuple[Report, bool]:
    """Rewrite `model` in place. Returns the report, and whether the model changed."""
    analyses = Analyses(model, options)
    validation.validate(model)
    validation.sort(model.graph)
    with _without_garbage_collection():
        proposals = _commit_all(analyses)
    if is_changed := any(each.emit for each in proposals):
        stamp(model, options)
    report = _report(analyses, proposals)
    logger.debug("%s", report)
    return report, is_changed


def _commit_all(analyses: Analyses) -> list[Proposal]:
    """The proposals that stand. The model is put back after an error, or mere preparation."""
    model, options = analyses.model, analyses.options
    may_fail = options.float16 or options.fast or options.shared_cache or analyses.backend.release
    proposals: list[Proposal] = []
    backup = None
    try:
        for decide in _passes(analyses):
            proposals.append(proposal := decide(analyses))
            if proposal.emit and (proposal.only_prepares or may_fail) and backup is None:
                backup = copy_of(model)
            analyses = commit(analyses, proposal)
    except FuseError:
        if backup is not None:
            restore(model, backup)
        raise
    if any(each.emit and not each.only_prepares for each in proposals):
        _check_result(model)
        return proposals
    if backup is not None:
        restore(model, backup)
    return [_near_misses_of(each) if each.only_prepares else each for each in proposals]


def _near_misses_of(undone: Proposal) -> Proposal:
    return Proposal([each for each in undone.findings if isinstance(each, NearMiss)])


def _check_result(model: ir.Model) -> None:
    try:
        validation.validate(model)
    except FuseError as error:
        raise FuseError(f"a bug in this tool spoiled the result: {error}") from error


def _report(before: Analyses, proposals: list[Proposal]) -> Report:
    def entries(of_type: type[_Entry]) -> tuple[_Entry, ...]:
        findings = (each for proposal in proposals for each in proposal.findings)
        return tuple(each for each in findings if type(each) is of_type)

    model = before.model
    features = [feature for proposal in proposals for feature in proposal.features]
    is_rewritten = any((entries(FusedBlock), entries(Rewrite)))
    names = {block.name for block in entries(FusedBlock)}  # Later passes see their nodes.
    return Report(
        fused=entries(FusedBlock),
        unfused=entries(Unfused),
        kept=tuple(each for each in entries(Kept) if each.name.rpartition("/")[0] not in names),
        opset_before=before.opset,
        opset_after=opset_of(model),
        oldest_onnxruntime=str(max(releases.needs(model, features).values()))
        if is_rewritten
        else None,
        notes=tuple(dict.fromkeys((*entries(str), *entries(NoEffect), *entries(Detail)))),
        next_step=next(iter(entries(NextStep)), None),
        cuda_operators=tuple(cuda_operators(model)),
        rewrites=entries(Rewrite),
        declined=entries(Declined),
        near_misses=entries(NearMiss),
        float16=next(iter(entries(Conversion)), None),
        cuda_graph_blocker=capture_blocker(model),
        options=before.options.chosen(),
        domains=tuple(sorted({node.domain or "ai.onnx" for node in queries.all_nodes(model)})),
    )
