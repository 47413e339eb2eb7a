"""Where a run's time goes."""

import json
import os
import pickle
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.registry import provider_named
from onnx_sdpa_fuse.check.running.sessions import Feed, Session, provider_here, scratch_folder

_MOST_LISTED = 5


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    share: float  # Of the time of all nodes.


def slowest_operators(path: Path, feed: Feed, provider: Provider) -> tuple[OperatorTime, ...]:
    """onnxruntime times only a kernel's launch, unless a new process makes each launch wait."""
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
    return tuple(OperatorTime(name, time / total) for name, time in times.most_common(_MOST_LISTED))


def write_times(path: str, provider: str, scratch: str) -> None:
    """The microseconds that each operator takes in a second run, as the first one warms up."""
    session = Session(
        Path(path), provider_here(provider_named(provider)), profile=Path(scratch, "profile")
    )
    run = session.bound(pickle.loads(Path(scratch, "feed").read_bytes()))
    run()
    run()
    events = session.profile()
    times: dict[str, float] = defaultdict(float)
    for _, duration, details in events[len(events) // 2 :]:
        if details["op_name"] not in ("If", "Loop", "Scan"):  # Their nodes count on their own.
            times[details["op_name"]] += duration
    Path(scratch, "times.json").write_text(json.dumps(times))
