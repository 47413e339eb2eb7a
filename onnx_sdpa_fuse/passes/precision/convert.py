"""The float16 pass: measure, choose, and after each trial that fails, convert less."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.errors import ConversionError, UnmeasurableError
from onnx_sdpa_fuse.facts.ranges import LARGEST, SMALLEST, Calibration, Magnitudes
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, operands
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_tensor
from onnx_sdpa_fuse.passes.precision.choice import TypeChoice, TypeChooser
from onnx_sdpa_fuse.passes.precision.meanings import HEAVY, is_lookup
from onnx_sdpa_fuse.passes.precision.retyping import retype
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.report.data import Conversion, Declined, Finding
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_FAILURE = "no safe conversion to float16 was found"


def convert_to_float16(
    analyses: Analyses,
    calibrate: Callable[[Analyses], Calibration],
    problems: Sequence[str],
) -> Proposal:
    """Propose the conversion that comes after those whose trials found `problems`.

    Under `--fast` alone, a model that cannot be converted stays as it is.
    """
    is_demanded = analyses.options.float16
    if reason := _nothing_to_convert(analyses):
        return Proposal(
            [f"{reason}, so {'--float16 changes nothing' if is_demanded else 'its types stay'}."]
        )
    try:
        return _proposal(analyses, calibrate(analyses), problems)
    except (ConversionError, UnmeasurableError) as error:
        if is_demanded:
            raise
        return Proposal([Declined("float16", "the model", "the model", f"{error}.")])


def _proposal(analyses: Analyses, calibration: Calibration, problems: Sequence[str]) -> Proposal:
    magnitudes = Magnitudes(calibration.of(analyses.model), calibration.inside(analyses.model))
    choice = next(itertools.islice(_choices(analyses, magnitudes), len(problems), None), None)
    if choice is None:
        advice = "" if analyses.options.inputs else ". Real inputs may do better: pass --inputs"
        raise ConversionError(f"{_FAILURE}: {problems[-1]}{advice}")
    findings: list[Finding] = [_conversion(analyses, choice, calibration, magnitudes)]
    if choice.is_cautious:
        findings.append("A full conversion was off by too much. The casts of this one cost time.")
    if analyses.backend.device.fast_precision is None:
        findings.append("On the CPU, float16 halves the file, but most layers run slower in it.")
    return Proposal(findings, _emitter(analyses, choice, magnitudes))


def has_layers_to_convert(analyses: Analyses) -> bool:
    return _nothing_to_convert(analyses) is None


def _nothing_to_convert(analyses: Analyses) -> str | None:
    facts, weights = analyses.main_facts, Counter[ir.DataType | None]()
    for node in analyses.model.graph.all_nodes():
        if kind(node) in HEAVY or is_lookup(node, facts):
            stored = filter(None, map(stored_tensor, operands(node)))
            weights[facts.dtype(node.outputs[0])] += 1 + sum(tensor.size for tensor in stored)
    if sum(weights[each] for each in NARROW_TYPES) >= max(weights[FLOAT], 1):
        return "The model is in 16 bits already"
    if analyses.has_dynamic_scales and not analyses.options.float16:
        return "The model's int8 layers run only on the CPU, and in float32"
    return None if weights[FLOAT] else "The model has no float32 layers"


def _emitter(
    analyses: Analyses, choice: TypeChoice, magnitudes: Magnitudes
) -> Callable[[Edit], None]:
    facts = analyses.main_facts
    return lambda edit: edit.afterwards(
        lambda model: retype(model, edit, choice, facts, magnitudes)
    )


def _choices(analyses: Analyses, magnitudes: Magnitudes) -> Iterator[TypeChoice]:
    """Yield the choices that differ, the fastest first."""
    chooser, facts = TypeChooser(analyses, magnitudes), analyses.main_facts
    earlier: list[set[ir.Node]] = []
    for choice in chooser.choices():
        if not any(kind(node) in HEAVY or is_lookup(node, facts) for node in choice.half_nodes):
            reasons = dict.fromkeys(each.reason for each in choice.kept.values())
            raise ConversionError(f"{_FAILURE}: every layer needs float32, {' or '.join(reasons)}")
        if choice.half_nodes not in earlier:
            earlier.append(choice.half_nodes)
            yield choice


def _conversion(
    analyses: Analyses, choice: TypeChoice, calibration: Calibration, magnitudes: Magnitudes
) -> Conversion:
    graph = analyses.model.graph
    values = (value for node in graph.all_nodes() for value in node.outputs)
    # Masked scores are measured with their float32 fills, and become smaller.
    fitting = [v for v in values if v in choice.half_values and not magnitudes.is_too_large(v)]
    largest = max(fitting, key=lambda value: magnitudes.of(value) or 0)
    caches = [value for value in graph.inputs if value in choice.half_values]
    caches += [value for value in graph.outputs if value in choice.half_outputs]
    return Conversion(
        kept_in_float32=tuple(choice.kept.values()),
        smallest_headroom=LARGEST / max(magnitudes.of(largest) or 0, SMALLEST),
        smallest_headroom_at=str(largest.name),
        caches=tuple(str(value.name) for value in caches),
        inputs=calibration.inputs,
        has_given_inputs=bool(analyses.options.inputs),
    )
