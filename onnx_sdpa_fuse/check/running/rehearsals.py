"""Load a model in another process first, as onnxruntime's optimiser can take its process down."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running import plugins

CRASH = "onnxruntime crashes as it loads the model"
# It imports nothing of this package, so it starts quickly. It answers each line with another, and
# gives its memory back by ending once it has been idle for some seconds.
_PROGRAM = """
import json, os, sys, threading
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import onnxruntime as ort
request = sys.stdin.readline()
while request:
    path, provider, is_host, library = json.loads(request)
    options, problem = ort.SessionOptions(), None
    options.intra_op_num_threads = 1
    if is_host:
        options.add_session_config_entry("session.disable_prepacking", "1")
    elif not library:
        ort.preload_dlls()
    try:
        if library and provider not in ort.get_available_providers():
            ort.register_execution_provider_library(provider, library)
        if library:
            devices = [each for each in ort.get_ep_devices() if each.ep_name == provider]
            options.add_provider_for_devices(devices[:1], {})
        ort.InferenceSession(path, options, None if library else [provider], enable_fallback=0)
    except Exception as error:
        problem = " ".join(str(error).split())
    print(json.dumps(problem), file=answers, flush=True)
    idle = threading.Timer(10, os._exit, [0])
    idle.start()
    request = sys.stdin.readline()
    idle.cancel()
"""
# The workers that wait for a model, by the process that started them: a fork must not share one.
_idle: dict[int, list[subprocess.Popen[str]]] = defaultdict(list)
# The command sets this, as all its work is done in a process that may die.
is_supervised = False


def load_error(path: Path, provider: Provider) -> str | None:
    """Return onnxruntime's error for the model at `path`, or `CRASH`; None if it loads."""
    library = plugins.library_of(provider)
    request = json.dumps([str(path.absolute()), provider.name, provider == HOST, library])
    try:
        worker, has_waited = _idle[os.getpid()].pop(), True
    except IndexError:
        worker, has_waited = _start(), False
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_stop, worker)
        if answer := _ask(worker, request):
            cleanup.pop_all()
            _idle[os.getpid()].append(worker)
            problem: str | None = json.loads(answer)
            return problem
        was_idle_too_long = has_waited and worker.wait() == 0
    return load_error(path, provider) if was_idle_too_long else CRASH


def crashes(path: Path, provider: Provider) -> bool:
    """Whether loading the model at `path` would end a process that must not die."""
    return not is_supervised and load_error(path, provider) == CRASH


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def _ask(worker: subprocess.Popen[str], request: str) -> str:
    """Return the worker's answer; empty if it has ended."""
    assert worker.stdin is not None and worker.stdout is not None
    with contextlib.suppress(OSError):
        print(request, file=worker.stdin, flush=True)
    return worker.stdout.readline()


def _stop(worker: subprocess.Popen[str]) -> None:
    with contextlib.suppress(OSError), worker:  # A request may be left in a pipe that has closed.
        worker.kill()


@atexit.register
def _stop_all() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        _stop(worker)
