"""What onnxruntime and the GPU's drivers write to standard error, behind Python's back.

Most of it is warnings that nobody can act on, or errors of a trial from which the run recovers.
So it goes to a scratch file, and is shown only where it may hold the cause of a failure.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnx_sdpa_fuse.cli import terminal
from onnx_sdpa_fuse.files.staging import scratch_prefix
from onnx_sdpa_fuse.report import wrapping

_STANDARD_ERROR, _SUFFIX = 2, ".stderr"
# onnxruntime gives each message a colour, however many lines it has. Others write single lines.
_MESSAGE = re.compile(r"\x1b\[[\d;]+m.*?\x1b\[m|[^\n\x1b]+", re.DOTALL)
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ (?=\[)")
_WARNING = re.compile(r"\[[VIW]:onnxruntime|warning:", re.IGNORECASE)
_MOST_SHOWN = 12


class NativeLog:
    """The distinct messages of a run, without their colours and times."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @property
    def errors(self) -> list[str]:
        return [each for each in self.messages if not _WARNING.match(each)]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """`sys.stderr` still reaches the user. If the process dies, the file stays behind."""
        descriptor, name = tempfile.mkstemp(_SUFFIX, scratch_prefix())
        try:
            with _standard_error_into(descriptor):
                yield
        finally:
            os.close(descriptor)
            self.messages = _messages_in(Path(name))
            os.unlink(name)


def left_by(process: int | None) -> list[str]:
    """Return the messages of a process that has died."""
    paths = Path(tempfile.gettempdir()).glob(f"{scratch_prefix(process)}*{_SUFFIX}")
    return [message for path in paths for message in _messages_in(path)]


def _messages_in(path: Path) -> list[str]:
    # On Windows, onnxruntime writes two bytes for each character.
    text = path.read_bytes().replace(b"\0", b"").decode(errors="replace")
    plain = (" ".join(_DECORATION.sub("", each).split()) for each in _MESSAGE.findall(text))
    return list(dict.fromkeys(filter(None, plain)))


def show(messages: list[str]) -> None:
    """Of many messages, the first tend to hold the cause, and the last what ended the run."""
    if (left_out := len(messages) - _MOST_SHOWN) > 1:
        half = _MOST_SHOWN // 2
        messages = [*messages[:half], f"... and {left_out:,} more ...", *messages[-half:]]
    if lines := [line for each in messages for line in wrapping.paragraph(each, 2)]:
        terminal.show("\n".join(("onnxruntime or a driver has logged:", *lines)), sys.stderr)


@contextlib.contextmanager
def _standard_error_into(descriptor: int) -> Iterator[None]:
    python = sys.stderr
    python.flush()
    with open(
        os.dup(_STANDARD_ERROR), "w", buffering=1, encoding=python.encoding, errors=python.errors
    ) as real:
        os.dup2(descriptor, _STANDARD_ERROR)
        try:
            with contextlib.redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), _STANDARD_ERROR)
