"""The flag that a user should try next. It is advised only once it is known to work."""

import dataclasses
from typing import Any

from onnx_sdpa_fuse.backends.backend import backend_for
from onnx_sdpa_fuse.errors import ConversionError, FuseError
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.cache.empty_rows import drop_zeroing_of_empty_rows
from onnx_sdpa_fuse.passes.cache.position_biases import respell_position_biases
from onnx_sdpa_fuse.passes.cache.share import count_positions_from_the_past, decoder_of
from onnx_sdpa_fuse.passes.padding.skip import skip_padding
from onnx_sdpa_fuse.report.data import NextStep
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal, commit

_ANY_CAPACITY = 16
_BEFORE_SHARING = (
    count_positions_from_the_past,
    respell_position_biases,
    drop_zeroing_of_empty_rows,
)


def advise(now: Analyses) -> Proposal:
    step = _next_step(now)
    return Proposal([NextStep(step)] if step else [])


def _next_step(now: Analyses) -> str | None:
    options = now.options
    if now.blocks and not (options.fuses_layers or options.float16):
        return "--fast also speeds up the rest of each layer, which gains far more."
    if options.skip_padding or options.shared_cache:
        return None
    if any(block.cache for block in now.blocks) and _would_share(now):
        return "to generate faster, add --shared-cache N, where N is the most tokens."
    if any(block.has_padded_tokens for block in now.blocks) and _would_skip(now):
        return "if your batches are padded, add --skip-padding."
    return None


def _with_flag(now: Analyses, **flag: Any) -> Options | None:
    """Return None if the flag does not go with the others."""
    try:
        backend_for(options := dataclasses.replace(now.options, **flag))
    except FuseError:
        return None
    return options


def _would_share(now: Analyses) -> bool:
    if (options := _with_flag(now, shared_cache=_ANY_CAPACITY)) is None:
        return False
    trial = Analyses(now.model, options, now.facts)
    try:
        for prepare in _BEFORE_SHARING:
            if prepare(trial).emit:
                trial = Analyses(copy_of(now.model), options) if trial.model is now.model else trial
                trial = commit(trial, prepare(trial))
        decoder_of(trial)
    except (Refusal, ConversionError):
        return False
    return True


def _would_skip(now: Analyses) -> bool:
    options = _with_flag(now, skip_padding=True)
    return bool(options and skip_padding(Analyses(now.model, options, now.facts)).emit)
