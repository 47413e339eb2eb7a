"""What the program shows of its progress and of onnxruntime's own logs, as a process of its own."""

import contextlib
import os
import struct
import subprocess
import sys

import pytest

from onnx_sdpa_fuse.cli import native_logs
from tests.support import MODELS, ROOT

NOISE = (
    "\x1b[0;93m2026-01-02 03:04:05.{:09} [W:onnxruntime:Default, scatter_nd.h:51 Scatter] Indices\n"
    "may repeat.\x1b[m\nWarning: maxDynamicUniformBuffers artificially reduced.\n"
    "\x1b[1;31m2026-01-02 03:04:05.6 [E:onnxruntime:Default, cuda_call.cc:1] CUDNN failure\x1b[m\n"
)
PROGRAM = """
import os, sys, onnxruntime
from onnx_sdpa_fuse.cli import command
real_run = onnxruntime.InferenceSession.run
def run(*arguments):
    for number in range(100):
        os.write(2, {noise!r}.format(number).encode())
    {in_each_run}
    return real_run(*arguments)
onnxruntime.InferenceSession.run = run
command.provider_problem = lambda provider: {problem!r}
sys.exit(command.main())
"""
DIES = "os.write(2, b'free(): invalid pointer\\n'); os.kill(os.getpid(), 9)"
WARNINGS, ERROR = ("Indices may repeat.", "maxDynamic"), "CUDNN failure"


def command(*flags, in_each_run="", problem=None):
    program = PROGRAM.format(noise=NOISE, in_each_run=in_each_run, problem=problem)
    model = MODELS / "vision.onnx"
    return [sys.executable, "-c", program, model, "--device", "cpu", "--verify", *flags]


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        (command("--report", "/dev/stderr"), 0, ['"version"']),
        (command("--expect", "9"), 1, [ERROR]),
        (command(in_each_run="raise RuntimeError"), 2, [ERROR]),
        (command("--explain"), 0, [*WARNINGS, ERROR]),
        (command(problem="a library is missing"), 0, [*WARNINGS, ERROR]),
        (command(in_each_run=DIES), 1, [*WARNINGS, ERROR, "invalid pointer"]),
    ],
    ids=["success", "failed check", "error", "explain", "no provider", "crash"],
)
def test_native_logs_show_once_and_only_if_they_matter(arguments, status, shown, tmp_path):
    settings = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, env=settings)
    assert done.returncode == status
    for each in {*WARNINGS, ERROR, *shown}:
        assert done.stderr.count(each) == (each in shown)
    assert "\x1b" not in done.stderr
    assert not list(tmp_path.glob(".onnx-fuse-sdpa*"))


def test_of_many_messages_the_first_and_the_last_show(capsys):
    native_logs.show([f"<{number}>" for number in range(1000)])
    shown = capsys.readouterr().err
    assert "<0>" in shown and "<999>" in shown and len(shown.splitlines()) < 20


def on_a_terminal(arguments, columns, kind="xterm"):
    """Return what a pseudo-terminal gets as standard error, while standard output is a pipe."""
    pty, termios, fcntl = map(pytest.importorskip, ("pty", "termios", "fcntl"))
    screen, program_side = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    settings, received = os.environ | {"TERM": kind}, b""
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=program_side, cwd=ROOT, env=settings
    ):
        os.close(program_side)
        with contextlib.suppress(OSError):  # Linux ends a terminal with an error.
            while chunk := os.read(screen, 4096):
                received += chunk
    os.close(screen)
    return received.decode()


def test_progress_rewrites_one_line_that_fits_and_leaves_it_empty():
    first, *lines, last = on_a_terminal(command(), columns=30).split("\r\x1b[K")
    assert first == last == ""
    assert "vision.onnx: Reading" in lines and max(map(len, lines)) == 29
    assert all(each.isprintable() for each in lines)


def test_after_a_crash_the_message_starts_on_an_empty_line():
    last = on_a_terminal(command(in_each_run=DIES), columns=0).split("\r\x1b[K")[-1]
    assert last.startswith("onnxruntime or a driver") and "the process died" in last


def test_a_dumb_terminal_gets_no_control_codes():
    assert "\x1b" not in on_a_terminal(command(), columns=80, kind="dumb")
