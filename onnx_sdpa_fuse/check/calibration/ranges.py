"""Measure a float32 model for its conversion."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.calibration.extremes import RangeRecorder, Watched
from onnx_sdpa_fuse.check.running.sessions import RunError, scratch_folder
from onnx_sdpa_fuse.check.samples.inputs import Sample
from onnx_sdpa_fuse.errors import UnmeasurableError
from onnx_sdpa_fuse.facts.ranges import Extremes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.copies import Copier, copy_of
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.rewriting.analyses import Analyses

logger = logging.getLogger(__name__)


class Ranges:
    """The extremes of a model's values. They are kept by name, so they hold for its copies too."""

    def __init__(self, analyses: Analyses, samples: Sequence[Sample], provider: Provider) -> None:
        facts = analyses.main_facts
        copier = Copier()
        model = copy_of(analyses.model, copier)
        named = _named_values(analyses.model)
        measured = {copier[value]: key for key, value in named if _needs_measuring(value, facts)}
        logger.info("Measuring ranges")
        with scratch_folder() as scratch:
            try:
                recorder = RangeRecorder(model, Watched(measured), provider, scratch)
                for sample in samples:
                    recorder.run(sample.feed)
            except RunError as error:
                raise UnmeasurableError(f"ranges cannot be measured: {error}") from error
        self._extremes = {measured[copy]: each for copy, each in recorder.extremes.items()}
        self.inputs = tuple(sample.label for sample in samples)

    def of(self, model: ir.Model) -> dict[ir.Value, Extremes]:
        named = _named_values(model)
        return {value: self._extremes[key] for key, value in named if key in self._extremes}


def _named_values(model: ir.Model) -> Iterator[tuple[tuple[str | None, int], ir.Value]]:
    """Yield each value with its name and a count, as two branches may use the same names."""
    seen = Counter[str | None]()
    for graph, _ in queries.all_graphs(model.graph):
        for value in (*graph.inputs, *(each for node in graph for each in node.outputs)):
            seen[value.name] += 1
            yield (value.name, seen[value.name]), value


def _needs_measuring(value: ir.Value, facts: Facts) -> bool:
    is_copy = kind(value.producer()) in operators.REARRANGING
    return facts.dtype(value) == FLOAT and not is_copy and stored_tensor(value) is None
