"""The command's work on one file or a folder: fuse, check, and write only if the checks pass."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_sdpa_fuse import pipeline
from onnx_sdpa_fuse.check.benchmark import Benchmark, benchmark
from onnx_sdpa_fuse.check.verify import Verification, verify
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.report.report import Report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checks:
    verify: bool = False
    benchmark: bool = False
    require_all: bool = False
    dims: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, Array] = field(default_factory=dict)

    def suiting(self, model: ir.Model) -> "Checks":
        """The models of a folder each take those of the given sizes and inputs that they have."""
        names = {value.name for value in model.graph.inputs}
        dims = {str(dim) for value in model.graph.inputs for dim in value.shape or ()}
        return dataclasses.replace(
            self,
            dims={name: size for name, size in self.dims.items() if name in dims},
            inputs={name: array for name, array in self.inputs.items() if name in names},
        )


@dataclass
class Outcome:
    name: str
    report: Report
    verification: Verification | None = None
    benchmark: Benchmark | None = None
    failures: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        checks = {"verification": self.verification, "benchmark": self.benchmark}
        return self.report.to_dict() | {k: dataclasses.asdict(v) for k, v in checks.items() if v}


def run(source: Path, destination: Path | None, options: Options, checks: Checks) -> list[Outcome]:
    targets = _targets(source, destination)
    models = [path for path in targets if path.suffix == ".onnx" or path == source]
    outcomes, data_files = [], set[Path]()
    with _staging(destination) as (staging, root):
        for path in models:
            logger.info("Reading %s", path)
            model = loading.load(path)
            data_files |= {Path(tensor.path) for tensor in loading.external_tensors(model)}
            outcome = Outcome(
                targets[path].as_posix() if source.is_dir() else path.name,
                pipeline.run(model, options)[0],
            )
            if checks.require_all and not outcome.report.all_fused:
                outcome.failures.append("attention is left unfused")
            if destination or checks.verify or checks.benchmark:
                fused = staging.add_model(model, path, root / targets[path])
                _check(outcome, path, fused, checks if len(models) == 1 else checks.suiting(model))
            outcomes.append(outcome)
        if destination is not None and not any(outcome.failures for outcome in outcomes):
            for path in (
                targets.keys() - models if destination.resolve() != source.resolve() else ()
            ):
                if path.resolve() not in data_files:
                    staging.add_copy(path, root / targets[path])
            staging.commit(spared=data_files)
    return outcomes


def _check(outcome: Outcome, original: Path, fused: Path, checks: Checks) -> None:
    if checks.verify:
        outcome.verification = verify(original, fused, dims=checks.dims, inputs=checks.inputs)
        if outcome.verification.problem is not None:
            outcome.failures.append(outcome.verification.problem.rstrip("."))
    if checks.benchmark and not outcome.failures:
        outcome.benchmark = benchmark(original, fused, dims=checks.dims, inputs=checks.inputs)


@contextlib.contextmanager
def _staging(destination: Path | None) -> Iterator[tuple[saving.Staging, Path]]:
    """Without a destination, the checks still need the fused model somewhere."""
    with contextlib.ExitStack() as stack:
        root = destination or Path(stack.enter_context(tempfile.TemporaryDirectory()), "fused")
        yield stack.enter_context(saving.staging(root)), root


def _targets(source: Path, destination: Path | None) -> dict[Path, Path]:
    """Each file to read, and where it goes relative to `destination`."""
    if not source.is_dir():
        if destination is not None and destination.is_dir():
            raise FuseError(f"cannot write {destination}: it is a folder")
        return {source: Path()}
    found = {
        path: path.relative_to(source) for path in sorted(source.rglob("*")) if not path.is_dir()
    }
    found = {path: relative for path, relative in found.items() if ".git" not in relative.parts}
    if not any(path.suffix == ".onnx" for path in found):
        raise FuseError(f"{source} is a folder without any .onnx file")
    if destination is not None and (destination.suffix == ".onnx" or destination.is_file()):
        raise FuseError(f"{source} is a folder, so the output must be one too, not {destination}")
    if destination is not None and source.resolve() in destination.resolve().parents:
        raise FuseError(f"the output {destination} lies inside the input folder")
    return found
