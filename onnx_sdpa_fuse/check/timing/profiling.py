"""Where a run's time goes."""

import json
import os
import pickle
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.registry import provider_named
from onnx_sdpa_fuse.check.running.sessions import Feed, Session, provider_here, scratch_folder
from onnx_sdpa_fuse.check.timing.kinds import kind_of_work
from onnx_sdpa_fuse.operators import CONTROL_FLOW
from onnx_sdpa_fuse.report.wrapping import grouped

_RUNS = 6  # The first one warms up.


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    share: float  # Of the time of all nodes.


@dataclass(frozen=True)
class KindTime:
    kind: str
    share: float  # Of the time of all nodes.
    operators: tuple[str, ...]  # The slowest first.


def by_kind(times: Sequence[OperatorTime]) -> tuple[KindTime, ...]:
    """Add up the times of the operators that do one kind of work, the slowest kind first."""
    kinds = (
        KindTime(
            kind_of_work(group[0].operator),
            sum(each.share for each in group),
            tuple(each.operator for each in group),
        )
        for group in grouped(times, lambda each: kind_of_work(each.operator))
    )
    return tuple(sorted(kinds, key=lambda each: -each.share))


def operator_times(path: Path, feed: Feed, provider: Provider) -> tuple[OperatorTime, ...]:
    """Return the time of each operator in one run, the slowest first.

    onnxruntime times only a kernel's launch, unless a new process makes each launch wait.
    """
    if provider.plugin:  # Nothing makes its launches wait, so their times would mislead.
        return ()
    with scratch_folder() as scratch:
        (scratch / "feed").write_bytes(pickle.dumps(feed))
        program = f"import sys, {__name__} as own; own.write_times(*sys.argv[1:])"
        command = [sys.executable, "-c", program, str(path), provider.name, str(scratch)]
        settings = {"CUDA_LAUNCH_BLOCKING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
        times = Counter(json.loads((scratch / "times.json").read_text()))
    total = times.total() or 1
    return tuple(OperatorTime(name, time / total) for name, time in times.most_common())


def write_times(path: str, provider: str, scratch: str) -> None:
    """Write the median of the microseconds that each operator takes in a run."""
    session = Session(
        Path(path), provider_here(provider_named(provider)), profile=Path(scratch, "profile")
    )
    run = session.bound(pickle.loads(Path(scratch, "feed").read_bytes()))
    for _ in range(_RUNS):
        run()
    events = session.profile()
    per_run = len(events) // _RUNS
    runs = [_by_operator(events[at * per_run : (at + 1) * per_run]) for at in range(1, _RUNS)]
    medians = {name: statistics.median(each[name] for each in runs) for name in runs[0]}
    Path(scratch, "times.json").write_text(json.dumps(medians))


def _by_operator(events: Sequence[tuple[str, float, dict[str, Any]]]) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for _, duration, details in events:
        if details["op_name"] not in CONTROL_FLOW:  # Their nodes count on their own.
            times[details["op_name"]] += duration
    return times
