"""The command's work on one file or a folder: fuse, check, and write only if the checks pass."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.devices.registry import device_named
from onnx_sdpa_fuse.check.calibration.trial import OriginalFile
from onnx_sdpa_fuse.check.equivalents import missing_operators
from onnx_sdpa_fuse.check.judging.verify import verify
from onnx_sdpa_fuse.check.running import loads
from onnx_sdpa_fuse.check.running.sessions import (
    installed_release,
    provider_here,
    provider_problem,
    scratch_folder,
)
from onnx_sdpa_fuse.check.timing.benchmark import benchmark
from onnx_sdpa_fuse.cli.outcome import Outcome
from onnx_sdpa_fuse.cli.sharing import Sharing
from onnx_sdpa_fuse.errors import ConversionError, FuseError, UnprovenError
from onnx_sdpa_fuse.files import folders, genai, loading
from onnx_sdpa_fuse.files.checkpoints import check_is_exported
from onnx_sdpa_fuse.files.folders import CacheTypes, Listing
from onnx_sdpa_fuse.files.manifests import Manifests
from onnx_sdpa_fuse.files.staging import Staging, real, staging
from onnx_sdpa_fuse.files.transformers_js import CacheSettings
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.interface.buffers import find_shared_cache
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.pipeline.positions import run_stages_with_positions
from onnx_sdpa_fuse.pipeline.run import run_stages

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checks:
    verify: bool = False
    benchmark: bool = False
    require_all: bool = False
    expect: int = 0
    device: str = Options.device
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


@contextlib.contextmanager
def _naming(model: Path) -> Iterator[None]:
    try:
        yield
    except FuseError as error:
        if model.name in str(error):
            raise
        raise FuseError(f"{model.as_posix()}: {error}") from error


def _size_of(path: Path, model: ir.Model) -> int:
    """Of the file that holds `model`, and of the files that hold its weights."""
    return sum(each.stat().st_size for each in (path, *loading.data_files(model)))


class Job:
    """`outcomes`, `failures` and `notices` fill as it runs."""

    def __init__(self, source: Path, checks: Checks) -> None:
        check_is_exported(source)
        self.is_folder = source.is_dir()
        self.outcomes: list[Outcome] = []
        self.failures: list[str] = []
        self._source, self._checks = source, checks
        self._listing = folders.listing(source) if self.is_folder else Listing([Path()])
        self.notices = self._listing.notices
        self._data_files: set[Path] = set()
        self._caches = CacheTypes()
        self._sharing = Sharing(source, self._listing.models)
        self._manifests = Manifests(source)
        self._cache_settings = CacheSettings(source)
        self._generated: set[Path] = set()
        self._untaken = {*checks.dims, *checks.inputs}  # By the models so far.

    def compare(self, other: Path, report: Path | None) -> None:
        """Check the input against another model, and fuse nothing."""
        if self.is_folder:
            raise FuseError("--against compares two files, not folders")
        for path in (self._source, other):
            self._protect_weights(loading.load(path), report)
        self.outcomes.append(outcome := Outcome(other.name))
        self._run_checks(outcome, self._source, other, self._checks, loading.load(other))

    def fuse(self, destination: Path | None, options: Options, report: Path | None) -> None:
        self._check_destination(destination, report)
        with contextlib.ExitStack() as stack:
            # Without a destination, the checks still need the result somewhere.
            root = destination or stack.enter_context(scratch_folder()) / "result"
            others = [root / each for each in self._listing.others]
            stage = stack.enter_context(staging(root, others))
            for relative in self._listing.models:
                with _naming(relative) if self.is_folder else contextlib.nullcontext():
                    self._fuse_one(relative, options, stage, (root, report), bool(destination))
            for name in sorted(self._untaken):
                self.notices.append(f"Warning: no model has an input or a dimension '{name}'.")
            self.notices += self._sharing.notices()
            self._check_count()
            self.failures += self._caches.mismatches() if options.float16 or options.fast else []
            if destination is not None and not self.failures:
                self._copy_others(stage, destination)
                stage.commit(spared=self._data_files)

    def _check_destination(self, destination: Path | None, report: Path | None) -> None:
        source = self._source
        listed = (*self._listing.models, *self._listing.others)
        roots = (each for each in (source, destination) if each)
        if report and real(report) in {real(root / each) for root in roots for each in listed}:
            raise FuseError(f"cannot write the report to {report}: that is a model's file")
        if destination is None:
            return
        if not self.is_folder and destination.is_dir():
            raise FuseError(f"cannot write {destination}: it is a folder")
        form = onnx.serialization.registry.get_format_from_file_extension(destination.suffix)
        if not self.is_folder and form not in (None, "protobuf"):
            raise FuseError(
                f"cannot write {destination}: its ending stands for text, and models are written"
                " in binary. End it in .onnx"
            )
        is_file = destination.suffix == ".onnx" or (
            destination.exists() and not destination.is_dir()
        )
        if self.is_folder and is_file:
            raise FuseError(
                f"{source} is a folder, so the output must be one too, not {destination}"
            )
        if self.is_folder and real(source) in real(destination).parents:
            raise FuseError(f"the output {destination} lies inside the input folder")

    def _fuse_one(
        self,
        relative: Path,
        options: Options,
        stage: Staging,
        written: tuple[Path, Path | None],
        is_kept: bool,
    ) -> None:
        source, destination = self._source / relative, written[0] / relative
        name = relative.as_posix() if self.is_folder else source.name
        logger.info("Reading", extra={"model": name})
        model = loading.load(source)
        self._protect_weights(model, destination, written[1])
        data_files, caches = loading.data_files(model), folders.caches_of(model)
        inputs = {value.name for value in model.graph.inputs}
        size = _size_of(source, model)
        checks = self._checks.suiting(model) if len(self._listing.models) > 1 else self._checks
        self._untaken -= {*checks.dims, *checks.inputs}
        if options.float16 or options.fast:
            options = dataclasses.replace(
                options, inputs=checks.inputs, dims=checks.dims, folder=source.parent
            )
        shares_with_others = bool(options.shared_cache) and len(self._listing.models) > 1
        if shares_with_others and (objection := self._sharing.objection(relative, model)):
            options = dataclasses.replace(options, shared_cache=None)
            self.notices.append(objection)
        # Weights inside a model's file are parsed for each session, which is slower than a copy.
        file = OriginalFile(source, keeps_verdict=checks.verify)
        try:
            report, _ = run_stages(model, options, file if data_files or checks.verify else None)
        except ConversionError as error:
            self.outcomes.append(Outcome(name, refusal=str(error)))
            self.failures.append(f"{name}: {error}")
            return
        self._caches.add(name, caches, folders.caches_of(model))
        if options.shared_cache:
            self._sharing.add(relative, model)
        if self.is_folder:
            gained = [value for value in model.graph.inputs if value.name not in inputs]
            self._manifests.add_inputs(relative, gained)
            self._cache_settings.add(relative, caches, folders.caches_of(model))
        if is_too_new := loads.is_too_new(report):
            installed = installed_release()
            self.notices.append(
                f"Warning: onnxruntime {installed} is installed, and the result needs"
                f" {report.oldest_onnxruntime}. For this one, pass --runtime"
                f" onnxruntime-{installed}."
            )
        self.outcomes.append(outcome := Outcome(name, report))
        if checks.require_all and not report.all_fused:
            self.failures.append(f"{name}: attention is left unfused")
        is_judged = (checks.require_all or checks.expect) and loads.is_checked(size)
        if is_kept or is_judged or checks.verify or checks.benchmark:
            result = stage.add_model(model, source, data_files, destination)
            outcome.size = _size_of(result, model) if self.is_folder else None
            if self.is_folder and find_shared_cache(model):
                self._configure_genai(model, relative, stage, written[0], options)
            elif self.is_folder and genai.is_for_a_shared_cache(destination):
                self.notices.append(
                    f"Warning: the {genai.NAME} beside {destination} is for a shared cache, which"
                    " the result does not have. Remove it."
                )
            is_checked = loads.is_checked(size) and not is_too_new
            device, has_run = device_named(checks.device), report.float16 is not None
            providers = loads.able_providers(model, device.provider) if is_checked else []
            if providers and (
                problem := loads.load_problem(source, result, providers, is_valid=has_run)
            ):
                self.failures.append(f"{name}: {problem}")
            else:
                outcome.verification = file.verdict_on(result, device)
                self._run_checks(outcome, source, result, checks, model)

    def _configure_genai(
        self, model: ir.Model, relative: Path, stage: Staging, root: Path, options: Options
    ) -> None:
        if (path := relative.with_name(genai.NAME)) in self._generated:
            return
        provider = options.backend.device.provider if options.fast else HOST
        source = self._source / relative
        try:
            found = genai.configuration(model, source, provider, source.name)
            if not found.has_positions or found.counts_padding:
                name, original = genai.own_name(relative), loading.load(source)
                data_files = loading.data_files(original)
                if not found.has_positions:
                    run_stages_with_positions(model := original, options)
                model = genai.with_windows_of_real_tokens(model)
                warnings = found.warnings
                found = genai.configuration(model, source, provider, name)._replace(
                    warnings=warnings
                )
                stage.add_model(model, source, data_files, root / relative.with_name(name))
                self.notices.append(f"onnxruntime-genai will run {name}, a copy for its padding.")
        except UnprovenError as error:
            if len(self._listing.models) == 1:  # Else it is part of an encoder-decoder.
                self.notices.append(f"Wrote no {genai.NAME} for {relative}: {error.reason}.")
            return
        stage.add_text(found.text, root / path)
        self._generated.add(path)
        self.notices += [f"Warning: {each}" for each in found.warnings]

    def _protect_weights(self, model: ir.Model, *written: Path | None) -> None:
        self._data_files |= loading.data_files(model)
        for path in written:
            if path and path.exists() and any(map(path.samefile, self._data_files)):
                raise FuseError(f"cannot write {path}: it holds the weights of the input")

    def _run_checks(
        self, outcome: Outcome, original: Path, other: Path, checks: Checks, result: ir.Model
    ) -> None:
        wanted = device_named(checks.device).provider
        if checks.verify or checks.benchmark:
            # A folder's table has no room to say where each check ran.
            is_unsaid = self.is_folder and provider_here(wanted) != wanted
            absence = f"{wanted.title} is absent" if is_unsaid else None
            if problem := provider_problem(wanted) or absence:
                self.notices.append(f"The checks ran on the CPU, as {problem}.")
        if checks.verify:
            outcome.verification = outcome.verification or verify(
                original, other, dims=checks.dims, inputs=checks.inputs, device=checks.device
            )
            if (problem := outcome.verification.problem) is not None:
                self.failures.append(f"{outcome.name}: {problem.rstrip('.')}")
        if not checks.benchmark or self.failures:
            return
        if missing_operators(result, provider_here(wanted)):
            self.notices.append(f"Nothing was timed, as the result needs {wanted.title}.")
        else:
            outcome.benchmark = benchmark(
                original, other, dims=checks.dims, inputs=checks.inputs, device=checks.device
            )

    def _check_count(self) -> None:
        fused = sum(len(each.report.fused) for each in self.outcomes if each.report)
        if fused < self._checks.expect:
            self.failures.append(f"{self._checks.expect} blocks were expected, and {fused} fused")

    def _copy_others(self, stage: Staging, destination: Path) -> None:
        for relative, text in (self._manifests.texts() | self._cache_settings.texts()).items():
            stage.add_text(text, destination / relative)
            self._generated.add(relative)
        if real(destination) != real(self._source):
            for relative in self._listing.others:
                is_new = relative in self._generated
                if not is_new and real(self._source / relative) not in self._data_files:
                    stage.add_copy(self._source / relative, destination / relative)
