"""Latency before and after, on the user's own model and machine."""

import gc
import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.devices.registry import provider_named
from onnx_sdpa_fuse.check.equivalents import missing_operators
from onnx_sdpa_fuse.check.running.sessions import (
    ModelSource,
    RunError,
    Session,
    as_file,
    provider_for,
    scratch_folder,
)
from onnx_sdpa_fuse.check.running.shared_cache import CacheLayout
from onnx_sdpa_fuse.check.running.stand_ins import runnable, runnable_result
from onnx_sdpa_fuse.check.samples.dimensions import WantedSizes
from onnx_sdpa_fuse.check.samples.inputs import InputMaker, Padding, Sample
from onnx_sdpa_fuse.check.samples.trials import Request
from onnx_sdpa_fuse.check.timing.generation import Generation
from onnx_sdpa_fuse.check.timing.kernels import KernelRun, observe
from onnx_sdpa_fuse.check.timing.profiling import KindTime, OperatorTime, by_kind, operator_times
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.report import wrapping
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.tokens import order

logger = logging.getLogger(__name__)
_NEW_LENGTHS = 5
_FIRST_STEP_TOKENS = 4  # Such as Whisper's markers for the language and the task.
_WARM_UP_RUNS = 3
_MOST_OPERATORS = 5
_SMALLEST_SHARE = 0.005  # Less would be printed as 0%.
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 50, 1.0


@dataclass(frozen=True)
class Latency:
    """In milliseconds: the median at one length, and the mean over lengths not seen before."""

    repeated: float
    new_lengths: float | None
    peak_mib: int | None = None  # Of the GPU, with the weights.
    tokens_per_second: float | None = None  # With a shared cache: in steps, over the whole batch.


@dataclass(frozen=True)
class Benchmark:
    provider: str
    inputs: str
    before: Latency
    after: Latency
    kernels: tuple[KernelRun, ...]
    # Nodes of the fused model whose tensor work runs on the CPU although a GPU is in use.
    on_cpu: tuple[str, ...]
    slowest_operators: tuple[OperatorTime, ...] = ()
    time_by_kind: tuple[KindTime, ...] = ()

    def __str__(self) -> str:
        rows = [("", "before", "after", "speed-up")]
        for title, before, after in (
            ("repeated length", self.before.repeated, self.after.repeated),
            ("new lengths", self.before.new_lengths, self.after.new_lengths),
        ):
            if before is not None and after is not None:
                rows.append(
                    (title, f"{before:.2f} ms", f"{after:.2f} ms", f"{before / after:.2f}x")
                )
        if (old := self.before.tokens_per_second) and (new := self.after.tokens_per_second):
            rows.append(("tokens per second", f"{old:,.0f}", f"{new:,.0f}", f"{new / old:.2f}x"))
        if self.before.peak_mib is not None and self.after.peak_mib is not None:
            rows.append(
                (
                    "peak GPU memory",
                    f"{self.before.peak_mib:,} MiB",
                    f"{self.after.peak_mib:,} MiB",
                    "",
                )
            )
        lines = wrapping.paragraph(
            f"Latency on {provider_named(self.provider).title} ({self.inputs}):"
        )
        lines += [f"  {line}" for line in wrapping.table(rows)]
        lines += _where_the_time_goes(self.time_by_kind)
        for first, *alike in wrapping.grouped(self.kernels, lambda run: (run.operator, run.kernel)):
            blocks = f"'{first.block}'" + (f" and {len(alike)} more" if alike else "")
            lines += wrapping.paragraph(
                f"{first.operator} ran the {first.kernel} kernel for {blocks}."
            )
        if self.provider != HOST.name:
            lines += wrapping.paragraph(
                f"Fell back to the CPU: {', '.join(self.on_cpu) or 'nothing'}."
            )
        return "\n".join(lines)


def _where_the_time_goes(kinds: Sequence[KindTime]) -> list[str]:
    rows = [
        (each.kind, f"{each.share:4.0%}", ", ".join(each.operators[:_MOST_OPERATORS]))
        for each in kinds
        if each.share > _SMALLEST_SHARE
    ]
    lines = [f"  {line}" for line in wrapping.table(rows)]
    return ["Where the time goes after fusing:", *lines] if lines else []


def speed_up(found: Benchmark) -> float:
    """Of the steps, if there are any, and else of a run at a repeated length."""
    old, new = found.before.tokens_per_second, found.after.tokens_per_second
    return new / old if old and new else found.before.repeated / found.after.repeated


def verdicts(found: Benchmark) -> list[str]:
    before, after = found.before, found.after
    figures = f"{after.repeated:,.2f} ms in place of {before.repeated:,.2f}"
    if before.tokens_per_second and after.tokens_per_second:
        figures = f"{after.tokens_per_second:,.0f} tokens a second in place of "
        figures += f"{before.tokens_per_second:,.0f}"
    where = provider_named(found.provider).title
    sentences = [f"Speed-up on {where}: {speed_up(found):.2f}x, {figures} ({found.inputs})."]
    if found.on_cpu:
        nodes = wrapping.count(len(found.on_cpu), "node")
        sentences.append(f"{nodes} fell back to the CPU, such as {found.on_cpu[0]}.")
    return sentences


def benchmark(
    original: ModelSource,
    fused: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Array] | None = None,
    device: str | None = None,
) -> Benchmark:
    """Time two models. The keywords are those of `verify`."""
    with scratch_folder() as scratch:
        paths = as_file(original, scratch, "original"), as_file(fused, scratch, "fused")
        first, model = map(loading.load, paths)
        maker = InputMaker(analyses_of(first), dims or {}, inputs or {}, paths[0].parent)
        provider = provider_for(model, device)
        if missing := missing_operators(model, provider):
            raise FuseError(
                f"{provider.title} lacks {missing[0]}, so it cannot be timed here. Try --device cpu"
            )
        stand_in = runnable(paths[0], first, provider, scratch)
        paths = stand_in.path, runnable_result(paths[1], model, stand_in, provider, scratch)
        cache = CacheLayout(model)
        request, padding = _request(maker, model, cache, provider)
        maker.most_tokens = cache.capacity
        sample, _ = maker.accepted(Session(paths[0], provider), request, padding)
        if cache.buffers:
            before, after = (
                _generating(path, provider, sample, cache, path is paths[1]) for path in paths
            )
        else:
            shorter = [] if inputs else _shorter_samples(maker, sample, padding)
            before, after = (_latency(path, provider, sample, shorter) for path in paths)
        logger.info("Asking onnxruntime for its kernels")
        feed = cache.shared(sample.feed)
        kernels, on_cpu = observe(paths[1], feed, provider)
        times = operator_times(paths[1], feed, provider)
    label = sample.label + (", with float32 for bfloat16" if stand_in.is_widened else "")
    return Benchmark(
        provider.name,
        label,
        before,
        after,
        tuple(kernels),
        tuple(on_cpu),
        slowest_operators=times[:_MOST_OPERATORS],
        time_by_kind=by_kind(times),
    )


def _request(maker: InputMaker, model: ir.Model, cache: CacheLayout, provider: Provider) -> Request:
    """Return the case that the result was made for."""
    batch, length = provider.timed_batch
    if cache.buffers and maker.interface.encoder_keys:
        return WantedSizes(1, 1, past=_FIRST_STEP_TOKENS, is_real=True), "unpadded"
    if cache.capacity:
        is_first_step = not cache.buffers
        prompt = _FIRST_STEP_TOKENS if is_first_step else min(length, cache.capacity // 2)
        return WantedSizes(1, prompt, is_real=is_first_step), "unpadded"
    if order.DROPS in map(order.move_of, queries.all_nodes(model)):
        return WantedSizes(max(batch, 8), length), "of many lengths"
    return WantedSizes(batch, length, is_real=bool(maker.interface.signals)), "unpadded"


def _shorter_samples(maker: InputMaker, sample: Sample, padding: Padding) -> list[Sample]:
    sizings = (maker.dimensions.shortened(sample.sizing, by + 1) for by in range(_NEW_LENGTHS))
    return [maker.sample(sizing, padding) for sizing in sizings if sizing is not None]


def milliseconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1000


def median_milliseconds(run: Callable[[], None]) -> float:
    for _ in range(_WARM_UP_RUNS):
        run()
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS * 1000):
        times.append(milliseconds(run))
    return statistics.median(times)


def _memory(provider: Provider) -> Callable[[], int | None]:
    """What the GPU holds, each time that the result is called, over what it holds now."""
    gc.collect()
    if (used_mib := provider.used_mib) is None:
        return lambda: None
    start = used_mib()
    return lambda: max(0, used_mib() - start)


def _latency(path: Path, provider: Provider, sample: Sample, shorter: list[Sample]) -> Latency:
    logger.info("Timing: %s", sample.label)
    growth, session = _memory(provider), Session(path, provider, settings=provider.timing_options)
    repeated, peak = median_milliseconds(session.bound(sample.feed)), growth()
    try:
        first_runs = [milliseconds(session.bound(each.feed)) for each in shorter]
    except RunError:
        first_runs = []  # The model takes only some lengths.
    return Latency(repeated, statistics.mean(first_runs) if first_runs else None, peak)


def _generating(
    path: Path, provider: Provider, prompt: Sample, cache: CacheLayout, is_shared: bool
) -> Latency:
    """The time of the prompt, and the speed of the steps after it, in a CUDA graph if it can."""
    logger.info("Timing a prompt and its steps: %s", prompt.label)
    growth, settings = _memory(provider), dict(provider.timing_options)
    if is_shared and not analyses_of(loading.load(path)).capture_blocker(provider):
        settings |= provider.capture_options
    session = Session(path, provider, settings=settings)
    times = []
    for _ in range(_WARM_UP_RUNS):
        generation = Generation(session, prompt.feed, cache, is_shared=is_shared)
        times.append(milliseconds(generation.read_prompt))
    batch, length = generation.batch, generation.length
    steps = [
        milliseconds(generation.step)
        for _ in range(min(_MOST_RUNS, (cache.capacity or 0) - length))
    ]
    return Latency(
        min(times), None, growth(), 1000 * batch / statistics.median(steps) if steps else None
    )
