"""The last line of defence: onnxruntime loads a result wherever it loads its original."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.running.sessions import RunError, Session, is_installed
from onnx_sdpa_fuse.errors import FuseError

logger = logging.getLogger(__name__)
_LARGEST_CHECKED = 2**30  # Bytes. Loading more would undo the point of streaming.
# What onnxruntime says of a valid model that this build or release cannot run.
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|not a registered|No Op registered|Unsupported model IR|under development"
    "|[Nn]ot supported|Failed to allocate|out of memory"
)


def is_checked(size: int) -> bool:
    return size <= _LARGEST_CHECKED and is_installed()


def load_problem(original: Path, result: Path, providers: Iterable[Provider]) -> str | None:
    """Why `result` does not load where `original` does. Raises if `original` is invalid."""
    logger.info("Loading the result in onnxruntime")
    for provider in providers:
        if (own := _error(original, provider, optimise=False)) is not None:
            if _UNSUPPORTED.search(own):
                continue
            raise FuseError(f"{original} is invalid: onnxruntime cannot load it: {own}")
        if (problem := _error(result, provider)) and not _error(original, provider):
            return f"the result does not load on {provider.title}: {problem}"
    return None


def _error(path: Path, provider: Provider, *, optimise: bool = True) -> str | None:
    try:
        Session(path, provider, optimise=optimise, packs_weights=False)
    except RunError as error:
        return str(error)[:400]
    return None
