"""Progress, signals and printing."""

import contextlib
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from onnx_sdpa_fuse.report import wrapping

_CLEAR_LINE = "\r\x1b[K"


class _StatusLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        status = wrapping.printable(record.getMessage())[: shutil.get_terminal_size().columns - 1]
        print(_CLEAR_LINE + status, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(is_shown: bool) -> Iterator[None]:
    """Show the library's log as one line that rewrites itself."""
    logger, handler = logging.getLogger("onnx_sdpa_fuse"), _StatusLine()
    level = logger.level
    if is_shown:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        if is_shown:
            logger.removeHandler(handler)
            logger.setLevel(level)
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def without_foreign_logs() -> Iterator[None]:
    """onnx-ir warns of malformed models with their raw names. Our own error says as much."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def cleaning_up_on_termination() -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that no partial file stays behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def show(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"  # A StringIO has none.
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
