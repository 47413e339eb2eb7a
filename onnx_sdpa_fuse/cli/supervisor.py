"""Run the command in a process of its own, as onnxruntime can take its process down with it."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from onnx_sdpa_fuse.check.running import rehearsals
from onnx_sdpa_fuse.cli import native_logs, terminal
from onnx_sdpa_fuse.files.staging import scratch_prefix


def supervised(work: Callable[[], int], folders: Iterable[Path]) -> int | None:
    """Return the exit status of `work`, or None if its process died. Nothing stays in `folders`."""
    worker = multiprocessing.Process(target=_work, args=(work,))
    worker.start()

    received: list[int] = []

    def stop_the_worker(number: int, _frame: object) -> None:
        received.append(number)
        worker.terminate()

    previous = {
        each: signal.signal(each, stop_the_worker) for each in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        worker.join()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    status = 128 + received[0] if received and worker.exitcode else worker.exitcode
    if has_died := status is None or not 0 <= status < 256:
        terminal.clear_line()
    # A library may also end the process with a status, as OpenBLAS does when memory runs out.
    native_logs.show(native_logs.left_by(worker.pid))
    for folder in (*folders, Path(tempfile.gettempdir())):
        for path in folder.glob(f"{scratch_prefix(worker.pid)}*") if folder.is_dir() else ():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
    return None if has_died else status


def _work(work: Callable[[], int]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C arrives through the supervisor.
    rehearsals.is_supervised = True
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    sys.exit(work())


def _end_with_the_supervisor() -> None:
    """A command that was killed must not go on to write its result."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)
