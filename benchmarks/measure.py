"""What all suites share: sessions, timing, memory and the record of one measurement."""

import concurrent.futures
import dataclasses
import gc
import logging
import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections import Counter

import numpy as np
import onnx
import torch

from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.judging.comparison import compare
from onnx_sdpa_fuse.check.running import sessions
from onnx_sdpa_fuse.check.timing.benchmark import milliseconds
from onnx_sdpa_fuse.check.timing.kernels import observe

CUDNN_SWITCH = "ORT_ENABLE_CUDNN_FLASH_ATTENTION"
# A model that builds a cuDNN plan for every length shows nothing new after this many milliseconds.
PATIENCE = 2000
_FEWEST_ROUNDS, _MOST_ROUNDS, _RUNS_IN_A_TURN, _SECONDS_EACH = 3, 20, 5, 0.25
_UNREAD_ADDRESS = 256
_OPEN_TOGETHER = 5  # The sessions of one family take up to 32 GB of a GPU.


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
        error = "" if self.error is None else f"error {self.error:.1e}"
        cells = self.case, self.variant, time, memory, self.kernels, error, self.note
        return " | ".join(filter(None, cells))


def quiet():
    sessions.provider_here(CUDA)  # Loads CUDA's libraries.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sessions.onnxruntime().set_default_logger_severity(4)


def set_cudnn(is_on):
    """onnxruntime reads this when a session is made."""
    os.environ.pop(CUDNN_SWITCH, None)
    os.environ.update({} if is_on else {CUDNN_SWITCH: "0"})


def open_session(path, provider, **settings):
    if (failure := path.with_suffix(".error")).exists():
        raise sessions.RunError(failure.read_text())
    return sessions.Session(path, provider, settings=settings)


def bind_tensor(bind, name, tensor, shape=None):
    dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(str(tensor.dtype).removeprefix("torch.")))
    # An empty tensor has no address, and onnxruntime wants one.
    address = tensor.data_ptr() or _UNREAD_ADDRESS
    bind(name, tensor.device.type, 0, dtype, shape or tuple(tensor.shape), address)


def uncaptured():
    """Options for a run that stays out of the session's CUDA graph."""
    options = sessions.onnxruntime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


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
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.whole", "benchmarks.generation"])
    return concurrent.futures.ProcessPoolExecutor(count, context, quiet)


_prepared = []


def _prepare(prepare, job):
    _prepared.append(prepare(*job))
    if torch.cuda.is_available():  # The profiler takes seconds to start.
        launches_of(lambda: torch.ones(1, device="cuda").item())


def _start():
    _prepared.append(_prepared.pop()())


def _finish():
    return list(_prepared.pop())


def side_by_side(prepare, jobs):
    """`prepare(*job)` returns a function, which opens sessions and returns a generator of rows.

    All jobs prepare at once, a few open their sessions together, and one at a time measures.
    Each has its own process, as CUDA's libraries remember shapes for as long as one lives.
    """
    for group in _in_groups(jobs, 2 * os.cpu_count()):
        pools = [new_processes(1) for _ in group]
        preparing = [e.submit(_prepare, prepare, job) for e, job in zip(pools, group, strict=True)]
        concurrent.futures.wait(preparing)
        for few in _in_groups(list(zip(pools, group, preparing, strict=True)), _OPEN_TOGETHER):
            yield from _measured(few)


def _in_groups(items, count):
    return (items[start : start + count] for start in range(0, len(items), count))


def _measured(few):
    starting = [each if each.exception() else pool.submit(_start) for pool, _, each in few]
    concurrent.futures.wait(starting)
    for (pool, job, _), started in zip(few, starting, strict=True):
        try:
            started.result()
            yield from pool.submit(_finish).result()
        except Exception as error:  # Such as a peer's model that crashes its process.
            yield Row("failures", str(job[-1]), "all", note=brief(error))
        pool.shutdown()


def used_mib(provider):
    gc.collect()
    if provider != CUDA:
        return 0
    free, total = torch.cuda.mem_get_info()
    return (total - free) // 2**20


def kernels_of(path, feed, provider):
    runs, on_cpu = observe(path, feed, provider)
    names = "+".join(dict.fromkeys(run.kernel for run in runs))
    return names + (f" ({len(on_cpu)} nodes on the CPU: {on_cpu[0]})" if on_cpu else "")


def _launched(run):
    """The launches and the milliseconds of each kernel of a run. All products count as one."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    counts, times = Counter(), Counter()
    for each in (event for event in profile.key_averages() if event.device_time_total):
        name = re.sub(r"void |(\w+|\(anonymous namespace\))::", "", each.key)
        is_product = re.search("nvjet|gem[mv]", name) and "sdpa" not in name
        name = "products" if is_product else name[:28]
        counts[name] += each.count
        times[name] += each.device_time_total / 1000
    return counts, times


def launches_of(run):
    """How many kernels a run launches, and the milliseconds of those that take longest."""
    counts, times = _launched(run)
    slowest = ", ".join(f"{name} {time:.2f}" for name, time in times.most_common(8))
    return f"{counts.total()} launches, {times.total():.2f} ms: {slowest}"


def launch_counts(run):
    counts, times = _launched(run)
    return ", ".join(f"{n} {name} {1000 * times[name]:.0f} us" for name, n in counts.most_common())


def error_of(expected, actual, mask=None):
    """On every seventh channel, which is enough to tell a wrong model."""
    if mask is not None and expected.ndim == 3:
        real = mask[:, -expected.shape[1] :] != 0
        expected, actual = expected[real], actual[real]
    return compare(expected[..., ::7], actual[..., ::7]).error


def token_mask(batch, length, padding, random=None):
    """Padded rows keep from a sixteenth to all of their tokens. `random` varies that a little."""
    kept = np.linspace(length // 16, length, batch, dtype=int)[:, None]
    if random is not None:
        kept = np.clip(kept + random.integers(-length // 32, length // 32, kept.shape), 1, length)
    visible = np.arange(length) < (length if padding == "unpadded" else kept)
    visible = np.broadcast_to(visible, (batch, length)).astype(np.int64)
    return visible[:, ::-1].copy() if padding == "left-padded" else visible


def text_feed(batch, length, padding):
    ids = np.random.default_rng(0).integers(5, 8000, (batch, length))
    return {"input_ids": ids, "attention_mask": token_mask(batch, length, padding)}


def brief(error):
    return "fails: " + " ".join(str(error).split())[-90:]
