"""Progress, signals and printing."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from onnx_sdpa_fuse.report import wrapping

QUIET_SECONDS = 10.0
_CLEAR_LINE = "\r\x1b[K"
_USUAL_WIDTH = 80


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _width() -> int:
    """Of standard error, as standard output may go to a file. Some terminals do not tell theirs."""
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_WIDTH
    except OSError:
        return _USUAL_WIDTH


def clear_line() -> None:
    if _is_terminal():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


class _Progress(logging.Handler):
    """On a terminal, one line that rewrites itself. In a log, a line for each model and stage."""

    def __init__(self) -> None:
        super().__init__()
        self._model, self._stage, self._logged = "", "", set[str]()
        self._is_terminal, self._is_long = _is_terminal(), False

    def emit(self, record: logging.LogRecord) -> None:
        self._model = getattr(record, "model", self._model)
        prefix = f"{self._model}: " if self._model else ""
        status = wrapping.printable(prefix + record.getMessage())
        self._stage = wrapping.printable(prefix + record.getMessage().partition(":")[0])
        if self._is_terminal:
            print(_CLEAR_LINE + status[: _width() - 1], end="", file=sys.stderr, flush=True)
        elif self._is_long:
            self.log_stage()

    def log_stage(self) -> None:
        self._is_long = True
        if not self._is_terminal and self._stage not in self._logged:
            self._logged.add(self._stage)
            show(self._stage, sys.stderr)

    def close(self) -> None:
        clear_line()
        super().close()


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Show the library's log. A run that ends within seconds writes nothing into a file."""
    logger, handler = logging.getLogger("onnx_sdpa_fuse"), _Progress()
    level, timer = logger.level, threading.Timer(QUIET_SECONDS, handler.log_stage)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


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
