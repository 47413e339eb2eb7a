"""The trial of a conversion to float16: `verify`'s verdict on the final graph."""

import contextlib
import functools
import logging
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.check.calibration.ranges import Ranges
from onnx_sdpa_fuse.check.judging.verification import DOES_NOT_RUN, Verification
from onnx_sdpa_fuse.check.judging.verify import Verifier
from onnx_sdpa_fuse.check.running.sessions import RunError, as_file, provider_here, scratch_folder
from onnx_sdpa_fuse.check.samples.copies import WeightCopies
from onnx_sdpa_fuse.check.samples.inputs import Sample
from onnx_sdpa_fuse.check.samples.trials import usual_requests
from onnx_sdpa_fuse.errors import FuseError, UnmeasurableError
from onnx_sdpa_fuse.facts.ranges import TrialResult
from onnx_sdpa_fuse.files.fingerprints import fingerprint
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.rewriting.analyses import Analyses

logger = logging.getLogger(__name__)


class OriginalFile:
    """The file that a model was read from. Its trials run that, and no copy.

    A trial that passes has then done all that `verify` would, so its verdict can be kept.
    """

    def __init__(self, path: Path, *, keeps_verdict: bool) -> None:
        self.path, self._keeps_verdict = path, keeps_verdict
        self._passed: tuple[bytes, Device, Verification] | None = None

    def note_passed(self, result: Path, device: Device, verdict: Verification) -> None:
        if self._keeps_verdict:
            self._passed = fingerprint(result), device, verdict

    def verdict_on(self, result: Path, device: Device) -> Verification | None:
        """Return the trial's verdict, if `result` holds the very model that it has judged."""
        if self._passed is None:
            return None
        tried, tried_for, verdict = self._passed
        return verdict if tried_for == device and tried == fingerprint(result) else None


class Trials(contextlib.ExitStack):
    """The conversions of one model. Its ranges and its own outputs are measured only once."""

    def __init__(self, original: ir.Model, options: Options, file: OriginalFile | None) -> None:
        super().__init__()
        self.problems: list[str] = []  # Why each conversion so far has failed.
        self._original, self._options, self._file = original, options, file
        self._ranges: Ranges | None = None

    @functools.cached_property
    def _verifier(self) -> Verifier:
        options, scratch = self._options, self.enter_context(scratch_folder())
        provider = provider_here(options.backend.checked_on)
        path = self._file.path if self._file else as_file(self._original, scratch, "original")
        return Verifier(path, provider, options.dims, options.inputs, options.folder, scratch)

    def ranges(self, prepared: Analyses) -> Ranges:
        """Measure the model as it is before the conversion, on the inputs of the trial."""
        if self._ranges is None:
            reference = self._verifier.reference
            capacity = self._options.shared_cache if reference.maker.interface.pasts else None
            requests = usual_requests(reference.maker)
            try:
                runs = reference.trials(requests, capacity, steadies=True)
            except RunError as error:
                raise UnmeasurableError(str(error)) from error
            longer: list[Sample] = []
            if not WeightCopies(prepared):  # With its experts fused, the model takes them.
                longer = [s for each in requests for s in reference.maker.too_large_to_run(*each)]
            samples = [each.sample for each in runs]
            self._ranges = Ranges(prepared, samples, longer, reference.provider)
        return self._ranges

    def judge(self, result: ir.Model) -> TrialResult:
        """Try a result. If it fails, `problems` grows."""
        logger.info("Trying the conversion")
        provider, device = self._verifier.reference.provider, self._options.backend.device
        try:
            with scratch_folder() as scratch:
                path = as_file(result, scratch, "converted")
                found = self._verifier.verify(path, device, is_trial=True)
                if found.passed and self._file:
                    self._file.note_passed(path, device, found)
        except FuseError as error:  # `verify` could not pass it either.
            trial = TrialResult(provider.name, problem=str(error))
        else:
            trial = TrialResult(
                provider.name,
                problem=found.problem and found.problem.rstrip("."),
                error=found.largest_error,
                cosine=min((each.cosine for each in found.outputs), default=1.0),
                pinned_choices=found.pinned_choices,
            )
        self.problems += [trial.problem] if trial.problem else []
        return trial

    def failure_to_run(self, unconverted: ir.Model) -> str | None:
        """If no conversion has run, the cause may be another rewrite, which this result has too."""
        if not (self.problems and _is_from_a_kernel(self.problems[-1])):
            return None
        problem = self.judge(unconverted).problem
        return problem if problem and _is_from_a_kernel(problem) else None


def _is_from_a_kernel(problem: str) -> bool:
    """Inputs that onnxruntime rejects before any node runs say nothing about the nodes."""
    return problem.startswith(DOES_NOT_RUN) and "while running" in problem
