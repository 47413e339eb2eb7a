"""What all suites share: sessions, timing, memory and the record of one measurement."""

import concurrent.futures
import dataclasses
import gc
import logging
import multiprocessing
import os
import statistics
import time
import warnings

import numpy as np
import torch

from onnx_sdpa_fuse.check import sessions
from onnx_sdpa_fuse.check.benchmark import milliseconds
from onnx_sdpa_fuse.check.comparison import Comparison
from onnx_sdpa_fuse.check.kernels import observe

CUDNN_SWITCH = "ORT_ENABLE_CUDNN_FLASH_ATTENTION"
# A model that builds a cuDNN plan for every length shows nothing new after this many milliseconds.
PATIENCE = 4000
_FEWEST_ROUNDS, _MOST_ROUNDS, _RUNS_IN_A_TURN, _SECONDS_EACH = 3, 30, 5, 0.5


@dataclasses.dataclass
class Row:
    suite: str
    case: str
    variant: str
    milliseconds: float | None = None
    peak_mib: int | None = None
    kernels: str = ""
    error: float | None = None  # Against the unfused model, as a share of its largest output.
    note: str = ""

    def __str__(self):
        time = "-" if self.milliseconds is None else f"{self.milliseconds:.3f}"
        memory = "" if self.peak_mib is None else f"{self.peak_mib} MiB"
        error = "" if self.error is None else f"error {self.error:.0e}"
        cells = self.case, self.variant, time, memory, self.kernels, error, self.note
        return " | ".join(filter(None, cells))


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sessions.onnxruntime().set_default_logger_severity(4)


def set_cudnn(is_on):
    """onnxruntime reads this when a session is made."""
    os.environ.pop(CUDNN_SWITCH, None)
    os.environ.update({} if is_on else {CUDNN_SWITCH: "0"})


def open_session(path, provider, has_one_stream=False):
    # Grow the arena by just what is asked for, so that its size is the peak of what was needed.
    settings = {"arena_extend_strategy": "kSameAsRequested"} if provider == sessions.CUDA else {}
    settings |= {"use_ep_level_unified_stream": 1} if has_one_stream else {}
    return sessions.Session(path, provider, settings=settings)


def in_turns(runs):
    """The median milliseconds of each run. They take turns, as the machine's speed drifts."""
    times, deadline = {name: [] for name in runs}, time.monotonic() + _SECONDS_EACH * len(runs)
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for name, run in runs.items():
            run()
            times[name] += [milliseconds(run) for _ in range(_RUNS_IN_A_TURN)]
    return {name: statistics.median(each) for name, each in times.items()}


def new_processes(count):
    return concurrent.futures.ProcessPoolExecutor(
        count, multiprocessing.get_context("spawn"), quiet
    )


def in_new_process(function, *arguments):
    """CUDA's libraries remember shapes for as long as a process lives."""
    with new_processes(1) as pool:
        return pool.submit(function, *arguments).result()


def used_mib(provider):
    gc.collect()
    if provider != sessions.CUDA:
        return 0
    free, total = torch.cuda.mem_get_info()
    return (total - free) // 2**20


def kernels_of(path, feed, provider):
    runs, on_cpu = observe(path, feed, provider)
    names = "+".join(dict.fromkeys(run.kernel for run in runs))
    return names + (f" ({len(on_cpu)} nodes on the CPU: {on_cpu[0]})" if on_cpu else "")


def error_of(expected, actual, mask=None):
    tokens = None if mask is None else mask != 0
    return Comparison(tokens).of(expected, actual).error


def token_mask(batch, length, padding):
    """Padded rows keep between a half and all of their tokens."""
    kept = np.linspace(length // 2, length - 1, batch, dtype=int)[:, None]
    visible = np.arange(length) < (length if padding == "unpadded" else kept)
    visible = np.broadcast_to(visible, (batch, length)).astype(np.int64)
    return visible[:, ::-1].copy() if padding == "left-padded" else visible


def text_feed(batch, length, padding):
    ids = np.random.default_rng(0).integers(0, 8000, (batch, length))
    return {"input_ids": ids, "attention_mask": token_mask(batch, length, padding)}


def brief(error):
    return "fails: " + " ".join(str(error).split())[-90:]


def check_made(path):
    if (failure := path.with_suffix(".error")).exists():
        raise sessions.RunError(failure.read_text())
