"""Measure a float32 model for its conversion."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.calibration.extremes import RangeRecorder, Watched
from onnx_sdpa_fuse.check.calibration.inside_experts import write_out_inside
from onnx_sdpa_fuse.check.running.sessions import RunError, scratch_folder
from onnx_sdpa_fuse.check.samples.inputs import Sample
from onnx_sdpa_fuse.errors import UnmeasurableError
from onnx_sdpa_fuse.facts.ranges import Extremes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.copies import Copier, copy_of
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.rewriting.analyses import Analyses

logger = logging.getLogger(__name__)
_Key: TypeAlias = tuple[str | None, int]


class Ranges:
    """The extremes of a model's values. They are kept by name, so they hold for its copies too."""

    def __init__(
        self,
        analyses: Analyses,
        samples: Sequence[Sample],
        untried: Sequence[Sample],
        provider: Provider,
    ) -> None:
        """The original has run the `samples`. The model may reject those that are `untried`."""
        facts = analyses.main_facts
        copier = Copier()
        model = copy_of(analyses.model, copier)
        named = _named_values(analyses.model)
        measured = {copier[value]: key for key, value in named if _needs_measuring(value, facts)}
        inside = _inside_experts(measured, model)
        watched = Watched({*measured, *itertools.chain(*inside.values())})
        logger.info("Measuring ranges")
        with scratch_folder() as scratch:
            try:
                recorder = RangeRecorder(model, watched, provider, scratch)
                for sample in samples:
                    recorder.run(sample.feed)
            except RunError as error:
                raise UnmeasurableError(f"ranges cannot be measured: {error}") from error
            accepted = [each for each in untried if _runs(recorder, each)]
        found = recorder.extremes
        self._extremes = {key: found[copy] for copy, key in measured.items() if copy in found}
        self._inside = {
            key: [found[each] for each in values if each in found] for key, values in inside.items()
        }
        self.inputs = tuple(sample.label for sample in (*samples, *accepted))

    def of(self, model: ir.Model) -> dict[ir.Value, Extremes]:
        named = _named_values(model)
        return {value: self._extremes[key] for key, value in named if key in self._extremes}

    def inside(self, model: ir.Model) -> dict[ir.Value, list[Extremes]]:
        named = _named_values(model)
        return {value: self._inside[key] for key, value in named if key in self._inside}


def _runs(recorder: RangeRecorder, sample: Sample) -> bool:
    try:
        recorder.run(sample.feed)
    except RunError:
        return False
    return True


def _inside_experts(
    results: Mapping[ir.Value, _Key], model: ir.Model
) -> dict[_Key, list[ir.Value]]:
    """Write out the values within each MoE node that gives one of `results`."""
    edit = Edit(model, queries.opset_of(model))
    return {
        key: write_out_inside(node, edit)
        for value, key in results.items()
        if (node := queries.produced_by(value, operators.MOE))
    }


def _named_values(model: ir.Model) -> Iterator[tuple[_Key, ir.Value]]:
    """Yield each value with its name and a count, as two branches may use the same names."""
    seen = Counter[str | None]()
    for graph, _ in queries.all_graphs(model.graph):
        for value in (*graph.inputs, *(each for node in graph for each in node.outputs)):
            seen[value.name] += 1
            yield (value.name, seen[value.name]), value


def _needs_measuring(value: ir.Value, facts: Facts) -> bool:
    is_copy = kind(value.producer()) in operators.REARRANGING
    return facts.dtype(value) == FLOAT and not is_copy and stored_tensor(value) is None
