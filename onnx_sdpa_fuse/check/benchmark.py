"""Latency before and after, on the user's own model and machine."""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx_sdpa_fuse.check.dimensions import Wish
from onnx_sdpa_fuse.check.inputs import InputMaker, Sample
from onnx_sdpa_fuse.check.kernels import KernelRun, observe
from onnx_sdpa_fuse.check.sessions import (
    CUDA,
    ModelSource,
    RunError,
    Session,
    as_file,
    best_provider,
    provider_name,
)
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.report import layout

logger = logging.getLogger(__name__)
_NEW_LENGTHS = 5
_WARM_UP_RUNS = 3
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 50, 1.0


@dataclass(frozen=True)
class Latency:
    """In milliseconds: the median at one length, and the mean over lengths not seen before."""

    repeated: float
    new_lengths: float | None


@dataclass(frozen=True)
class Benchmark:
    provider: str
    inputs: str
    before: Latency
    after: Latency
    kernels: tuple[KernelRun, ...]
    # Nodes of the fused model whose tensor work runs on the CPU although CUDA is in use.
    on_cpu: tuple[str, ...]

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
        lines = layout.paragraph(f"Latency on {provider_name(self.provider)} ({self.inputs}):")
        lines += [f"  {line}" for line in layout.table(rows)]
        for first, *alike in layout.grouped(self.kernels, lambda run: (run.operator, run.kernel)):
            blocks = f"'{first.block}'" + (f" and {len(alike)} more" if alike else "")
            lines += layout.paragraph(
                f"{first.operator} ran the {first.kernel} kernel for {blocks}."
            )
        if self.provider == CUDA:
            lines += layout.paragraph(
                f"Fell back to the CPU: {', '.join(self.on_cpu) or 'nothing'}."
            )
        return "\n".join(lines)


def benchmark(
    original: ModelSource,
    fused: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Array] | None = None,
) -> Benchmark:
    """Time two models, on CUDA if it works here. `dims` and `inputs` are as for `verify`."""
    provider = best_provider()
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (
            as_file(original, Path(scratch), "original"),
            as_file(fused, Path(scratch), "fused"),
        )
        maker = InputMaker(loading.load(before), dims or {}, inputs or {})
        wish = Wish(8, 512) if provider == CUDA else Wish(1, 128)
        sample, _ = maker.accepted(Session(before, provider), wish, "unpadded")
        shorter = [] if inputs else _shorter_samples(maker, sample)
        latencies = [_latency(Session(path, provider), sample, shorter) for path in (before, after)]
        logger.info("Asking onnxruntime for its kernels")
        kernels, on_cpu = observe(after, sample.feed, provider)
    return Benchmark(
        provider, sample.label, latencies[0], latencies[1], tuple(kernels), tuple(on_cpu)
    )


def _shorter_samples(maker: InputMaker, sample: Sample) -> list[Sample]:
    sizings = (maker.dimensions.shortened(sample.sizing, by + 1) for by in range(_NEW_LENGTHS))
    return [maker.sample(sizing, "unpadded") for sizing in sizings if sizing is not None]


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


def _latency(session: Session, sample: Sample, shorter: list[Sample]) -> Latency:
    logger.info("Timing: %s", sample.label)
    repeated = median_milliseconds(session.bound(sample.feed))
    try:
        first_runs = [milliseconds(session.bound(each.feed)) for each in shorter]
    except RunError:
        first_runs = []  # The model takes only some lengths.
    return Latency(repeated, statistics.mean(first_runs) if first_runs else None)
