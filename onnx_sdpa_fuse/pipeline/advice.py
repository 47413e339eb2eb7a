"""The flag that a user should try next. It is advised only once it is known to work."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from onnx_sdpa_fuse.errors import ConversionError, FuseError
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.report.data import NextStep
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Pass, Proposal, commit

_ANY_CAPACITY = 16


def advise(now: Analyses, sharing: Sequence[Pass], skipping: Pass) -> Proposal:
    """`sharing` are the passes of `--shared-cache`, and `skipping` is that of `--skip-padding`."""
    step = _next_step(now, sharing, skipping)
    return Proposal([NextStep(step)] if step else [])


def _next_step(now: Analyses, sharing: Sequence[Pass], skipping: Pass) -> str | None:
    options = now.options
    if now.blocks and not (options.fuses_layers or options.float16):
        return "--fast also speeds up the rest of each layer, which gains far more."
    if options.skip_padding or options.shared_cache:
        return None
    has_cache = any(block.cache for block in now.blocks)
    if has_cache and _works(now, sharing, shared_cache=_ANY_CAPACITY):
        return "to generate faster, add --shared-cache N, where N is the most tokens."
    has_padding = any(block.has_padded_tokens for block in now.blocks)
    if has_padding and _works(now, [skipping], skip_padding=True):
        return "if your batches are padded, add --skip-padding."
    return None


def _works(now: Analyses, passes: Sequence[Pass], **flag: Any) -> bool:
    """Whether the last of `passes` would change the model under the flag. The others prepare it."""
    try:
        trial = Analyses(now.model, dataclasses.replace(now.options, **flag), now.facts)
    except FuseError:  # The flag does not go with the others.
        return False
    *preparing, last = passes
    try:
        for prepare in (each for each in preparing if each(trial).emit):
            if trial.model is now.model:
                trial = Analyses(copy_of(now.model), trial.options)
            trial = commit(trial, prepare(trial))
        return last(trial).emit is not None
    except ConversionError:
        return False
