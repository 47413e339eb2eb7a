"""The last line of defence: onnxruntime loads a result wherever it loads its original."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.equivalents import missing_operators
from onnx_sdpa_fuse.check.running import rehearsals
from onnx_sdpa_fuse.check.running.sessions import (
    ModelSource,
    RunError,
    Session,
    as_file,
    installed_release,
    is_installed,
    provider_here,
    scratch_folder,
)
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph.computed import is_readable
from onnx_sdpa_fuse.graph.tensors import slots
from onnx_sdpa_fuse.operators.records import Release
from onnx_sdpa_fuse.report.report import Report

logger = logging.getLogger(__name__)
_LARGEST_CHECKED = 2**30  # Bytes. Loading more would undo the point of streaming.
# What onnxruntime says of a valid model that this build or release cannot run.
_EARLY_BFLOAT16 = "Type 'tensor(bfloat16)' of input parameter"
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|not a registered|No Op registered|Unsupported model IR|under development"
    "|[Nn]ot supported|Failed to allocate|out of memory"
)


def is_checked(size: int) -> bool:
    return size <= _LARGEST_CHECKED and is_installed()


def is_too_new(report: Report) -> bool:
    """Whether the installed onnxruntime is older than the result needs."""
    needed = report.oldest_onnxruntime
    return needed is not None and is_installed() and Release.parse(needed) > installed_release()


def able_providers(result: ir.Model, wanted: Provider) -> list[Provider]:
    """Return the providers of this machine on which `result` must load."""
    providers = dict.fromkeys((HOST, provider_here(wanted)))
    return [each for each in providers if not missing_operators(result, each)]


def problem_in_memory(
    original: ModelSource, result: ir.Model, wanted: Provider, proto: onnx.ModelProto | None
) -> str | None:
    """As `load_problem`, for models that have no files. They are loaded in another process.

    `proto` is `result`, if the caller has serialised that already.
    """
    tensors = [tensor for tensor, _ in slots(result)]
    size = sum(each.nbytes for each in tensors if each.dtype != ir.DataType.STRING)
    if not (is_checked(size) and all(map(is_readable, tensors))):
        return None
    logger.info("Loading the result in onnxruntime")
    with scratch_folder() as scratch:
        if proto is None:
            path = as_file(result, scratch, "result")
        else:
            onnx.save(proto, path := scratch / "result.onnx")
        for provider in able_providers(result, wanted):
            problem = rehearsals.load_error(path, provider)
            if problem and not rehearsals.load_error(as_file(original, scratch, "own"), provider):
                return f"the result does not load on {provider.title}: {problem[:400]}"
    return None


def load_problem(
    original: Path, result: Path, providers: Iterable[Provider], *, is_valid: bool
) -> str | None:
    """Why `result` does not load where `original` does. Raises if `original` is invalid.

    Once it `is_valid`, as when it has run, it is loaded only where the result fails.
    """
    logger.info("Loading the result in onnxruntime")
    for provider in providers:
        if is_valid and load_error(result, provider) is None:
            continue
        if (own := load_error(original, provider, optimise=False)) is not None:
            if _UNSUPPORTED.search(own):
                continue
            # torch writes a Conv in bfloat16 at opsets that lack the type. A result may mend that.
            if _EARLY_BFLOAT16 in own:
                problem = load_error(result, provider)
                if problem is None or _UNSUPPORTED.search(problem):
                    continue
            raise FuseError(f"{original} is invalid: onnxruntime cannot load it: {own}")
        is_valid = True
        if (problem := load_error(result, provider)) and not load_error(original, provider):
            return f"the result does not load on {provider.title}: {problem}"
    return None


def load_error(path: Path, provider: Provider, *, optimise: bool = True) -> str | None:
    try:
        Session(path, provider, optimise=optimise, packs_weights=False)
    except RunError as error:
        return str(error)[:400]
    return None
