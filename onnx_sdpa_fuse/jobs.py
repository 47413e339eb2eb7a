"""The command's work on one file or a folder: fuse, check, and write only if the checks pass."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import fuser, loading, saving
from .errors import FuseError
from .facts.store import Array
from .options import Options
from .report import Report
from .runtime.benchmark import Benchmark, benchmark
from .runtime.verify import Verification, verify

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checks:
    verify: bool = False
    benchmark: bool = False
    require_all: bool = False
    dims: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, Array] = field(default_factory=dict)

    @property
    def run_the_model(self) -> bool:
        return self.verify or self.benchmark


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
    if destination is not None and destination.is_dir() and not source.is_dir():
        raise FuseError(f"cannot write {destination}: it is a folder")
    files = _files_in(source, destination) if source.is_dir() else [source]
    models = [path for path in files if path.suffix == ".onnx" or path == source]
    with _staging(destination) as (staging, root):
        outcomes, data_files = [], set[Path]()
        for path in models:
            target = root if path == source else root / path.relative_to(source)
            job = _Job(
                path, path.name if path == source else path.relative_to(source).as_posix(), checks
            )
            data_files |= job.data_files
            outcomes.append(
                job.run(
                    options,
                    staging if destination or checks.run_the_model else None,
                    target,
                    is_alone=len(models) == 1,
                )
            )
        if destination is not None and not any(outcome.failures for outcome in outcomes):
            is_in_place = destination.resolve() == source.resolve()
            for path in () if is_in_place else set(files) - set(models):
                if path.resolve() not in data_files:
                    staging.add_copy(path, root / path.relative_to(source))
            staging.commit()
    return outcomes


@contextlib.contextmanager
def _staging(destination: Path | None) -> Iterator[tuple[saving.Staging, Path]]:
    """Without a destination, the checks still need the fused model somewhere."""
    with contextlib.ExitStack() as stack:
        root = destination or Path(stack.enter_context(tempfile.TemporaryDirectory()), "fused")
        yield stack.enter_context(saving.staging(root)), root


def _files_in(folder: Path, destination: Path | None) -> list[Path]:
    files = sorted(
        p for p in folder.rglob("*") if p.is_file() and ".git" not in p.relative_to(folder).parts
    )
    if not any(path.suffix == ".onnx" for path in files):
        raise FuseError(f"{folder} is a folder without any .onnx file")
    if destination is not None and (destination.suffix == ".onnx" or destination.is_file()):
        raise FuseError(f"{folder} is a folder, so the output must be one too, not {destination}")
    if destination is not None and folder.resolve() in destination.resolve().parents:
        raise FuseError(f"the output {destination} lies inside the input folder")
    return files


class _Job:
    def __init__(self, path: Path, name: str, checks: Checks) -> None:
        logger.info("Reading %s", path)
        self._path, self._name, self._checks = path, name, checks
        self._model = loading.load(path)
        self.data_files = {Path(tensor.path) for tensor in loading.external_tensors(self._model)}

    def run(
        self, options: Options, staging: saving.Staging | None, target: Path, *, is_alone: bool
    ) -> Outcome:
        checks = self._checks
        outcome = Outcome(self._name, fuser.fuse(self._model, options)[0])
        if checks.require_all and not outcome.report.all_fused:
            outcome.failures.append("attention is left unfused")
        if staging is None:
            return outcome
        fused = staging.add_model(self._model, target)
        dims, inputs = (checks.dims, checks.inputs) if is_alone else self._own_sizes_and_inputs()
        if checks.verify:
            outcome.verification = verify(self._path, fused, dims=dims, inputs=inputs)
            outcome.failures += (
                []
                if outcome.verification.passed
                else [str(outcome.verification.problem).rstrip(".")]
            )
        if checks.benchmark and not outcome.failures:
            outcome.benchmark = benchmark(self._path, fused, dims=dims, inputs=inputs)
        return outcome

    def _own_sizes_and_inputs(self) -> tuple[dict[str, int], dict[str, Array]]:
        """The models of a folder each take those of the given names that they have."""
        values = self._model.graph.inputs
        names = {str(dim) for value in values for dim in value.shape or ()}
        return (
            {name: size for name, size in self._checks.dims.items() if name in names},
            {v.name: self._checks.inputs[v.name] for v in values if v.name in self._checks.inputs},
        )
