"""Measure a float32 model for its conversion, and try conversions on the same inputs."""

import logging
import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.calibration.extremes import RangeRecorder, Watched
from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from onnx_sdpa_fuse.check.judging.choices import by_their_scores, cuts_of_original, find_choices
from onnx_sdpa_fuse.check.judging.comparison import NOTHING_COMPARED, Agreement, Comparison
from onnx_sdpa_fuse.check.judging.cuts import apply_cuts, fed_from
from onnx_sdpa_fuse.check.running.sessions import RunError, provider_here, scratch_folder
from onnx_sdpa_fuse.check.samples.inputs import InputMaker
from onnx_sdpa_fuse.check.samples.trials import run_trials, steady_the_noise, usual_requests
from onnx_sdpa_fuse.errors import FuseError, UnmeasurableError
from onnx_sdpa_fuse.facts.ranges import Extremes, TrialResult
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.copies import Copier, copy_of
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.rewriting.analyses import Analyses

logger = logging.getLogger(__name__)
_LOWEST_USABLE_COSINE = 0.99


class Ranges:
    """The `Calibration` of the float16 pass."""

    def __init__(self, analyses: Analyses) -> None:
        options, facts = analyses.options, analyses.main_facts
        self._provider = provider_here(analyses.backend.checked_on)
        self._has_given_inputs = bool(options.inputs)
        maker = InputMaker(analyses, options.dims or {}, options.inputs or {}, options.folder)
        copier = Copier()
        model = copy_of(analyses.model, copier)
        measured = {
            copy: value for value, copy in copier.copies.items() if _needs_measuring(value, facts)
        }
        self._choices = find_choices(analyses.model, facts)
        self.choices = tuple(each.indices.node for each in self._choices)
        apply_cuts(model, cuts_of_original(self._choices), is_fed=False)
        logger.info("Measuring ranges")
        with scratch_folder() as scratch:
            try:
                recorder = RangeRecorder(model, Watched(measured), self._provider, scratch)
            except RunError as error:
                raise UnmeasurableError(
                    f"ranges cannot be measured, as loading fails: {error}"
                ) from error
            try:
                steady_the_noise(recorder, maker)
                self._trials = run_trials(recorder, maker, usual_requests(maker))
            except RunError as error:
                raise UnmeasurableError(str(error)) from error
        self.extremes: Mapping[ir.Value, Extremes] = {
            measured[copy]: each for copy, each in recorder.extremes.items()
        }
        self.inputs = tuple(trial.sample.label for trial in self._trials)

    def trial(self, converted: ir.Model, halves: Collection[ir.Value]) -> TrialResult:
        try:
            return self._trial(converted, halves)
        except RunError as error:
            raise FuseError(f"a bug in this tool spoiled the conversion: {error}") from error

    def _trial(self, converted: ir.Model, halves: Collection[ir.Value]) -> TrialResult:
        worst, pinned = NOTHING_COMPARED, [each.indices for each in self._choices]
        apply_cuts(converted, pinned, is_fed=True)
        with scratch_folder() as scratch:
            model = TrueFloat16(converted, halves, self._provider, scratch, finds_overflow=False)
            for sample, expected in self._trials:
                actual = model.run(sample.feed | fed_from(expected, pinned))
                wanted, got = (
                    by_their_scores(self._choices, e, expected) for e in (expected, actual)
                )
                floats = {name: each for name, each in wanted.items() if _holds_floats(each)}
                for found in Comparison(sample.real_tokens).of_outputs(floats, got).values():
                    worst = worst.worse(found)
        is_close = worst.error <= HALF.check_tolerance
        return TrialResult(worst.error, worst.cosine, is_close, self._problem(worst))

    def _problem(self, worst: Agreement) -> str | None:
        if worst.cosine >= _LOWEST_USABLE_COSINE:
            return None
        problem = f"an output has a cosine similarity of only {worst.cosine:.3f} to the original's"
        if worst.error == math.inf:
            problem = "an output is not finite, or has another shape"
        return problem if self._has_given_inputs else f"{problem}, on made-up inputs. Try --inputs"


def _needs_measuring(value: ir.Value, facts: Facts) -> bool:
    is_copy = kind(value.producer()) in operators.REARRANGING
    return facts.dtype(value) == FLOAT and not is_copy and stored_tensor(value) is None


def _holds_floats(output: object) -> bool:
    """A near tie may change an index or a label, however good the conversion."""
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"
