"""Measure a float32 model for its conversion, and try conversions on the same inputs."""

import logging
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.check.comparison import NOTHING_COMPARED, TOLERANCES, Comparison
from onnx_sdpa_fuse.check.extremes import Meter
from onnx_sdpa_fuse.check.inputs import InputMaker
from onnx_sdpa_fuse.check.overflow import TrueFloat16
from onnx_sdpa_fuse.check.sessions import RunError, best_provider, scratch_folder
from onnx_sdpa_fuse.check.trials import run_trials, steady_the_noise
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import kind, label
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.passes.base import Survey
from onnx_sdpa_fuse.passes.float16.ranges import Extremes, Fit

logger = logging.getLogger(__name__)
_LOWEST_USABLE_COSINE = 0.99


class Ranges:
    """The `Calibration` of the float16 pass."""

    def __init__(self, survey: Survey) -> None:
        model, options, facts = survey.model, survey.options, survey.facts[survey.model.graph]
        self._provider, self._has_given_inputs = best_provider(), bool(options.inputs)
        maker = InputMaker(model, options.dims or {}, options.inputs or {})

        def is_watched(value: ir.Value) -> bool:
            is_copy = kind(value.producer()) in traits.REARRANGING
            return facts.dtype(value) == FLOAT and not is_copy and stored_tensor(value) is None

        logger.info("Measuring ranges")
        with scratch_folder() as scratch:
            try:
                meter = Meter(model, is_watched, self._provider, scratch)
            except RunError as error:
                raise FuseError(f"ranges cannot be measured, as loading fails: {error}") from error
            steady_the_noise(meter, maker)
            self._trials = run_trials(meter, maker)
        self.extremes: Mapping[ir.Value, Extremes] = meter.extremes
        self.inputs = tuple(trial.sample.label for trial in self._trials)

    def fit(self, converted: ir.Model) -> Fit:
        try:
            return self._fit(converted)
        except RunError as error:
            raise FuseError(f"a bug in this tool spoiled the conversion: {error}") from error

    def _fit(self, converted: ir.Model) -> Fit:
        worst = NOTHING_COMPARED
        with scratch_folder() as scratch:
            model = TrueFloat16(converted, self._provider, scratch)
            for sample, expected in self._trials:
                actual = model.run(sample.feed)
                if (node := model.overflowing()) is not None:
                    return Fit(False, f"{label(node)} overflows, on {sample.label}")
                floats = {name: each for name, each in expected.items() if _holds_floats(each)}
                for found in Comparison(sample.real_tokens).of_outputs(floats, actual).values():
                    worst = worst.worse(found)
        is_usable = worst.cosine >= _LOWEST_USABLE_COSINE
        problem = f"an output has a cosine similarity of only {worst.cosine:.3f} to the original's"
        problem += "" if self._has_given_inputs else ", on made-up inputs. Try --inputs"
        return Fit(worst.error <= TOLERANCES["float16"], None if is_usable else problem)


def _holds_floats(output: object) -> bool:
    """A near tie may change an index or a label, however good the conversion."""
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"
