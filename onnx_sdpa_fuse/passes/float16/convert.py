"""The float16 pass: measure, choose, and propose the first choice that holds up in a trial."""

import logging
from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.graph.copies import Copier, copy_of
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, operands
from onnx_sdpa_fuse.graph.tensors import FLOAT, HALF_TYPES, stored_tensor
from onnx_sdpa_fuse.passes.base import Proposal, Survey, commit
from onnx_sdpa_fuse.passes.float16.choice import Choice, Chooser
from onnx_sdpa_fuse.passes.float16.meanings import LAYERS, is_lookup
from onnx_sdpa_fuse.passes.float16.ranges import LARGEST, SMALLEST, Calibration, Magnitudes
from onnx_sdpa_fuse.passes.float16.retyping import retype
from onnx_sdpa_fuse.passes.layers import idle, norms, products
from onnx_sdpa_fuse.passes.rules import Match, Rule, Site, merged_rules, rule_pass
from onnx_sdpa_fuse.report.data import Conversion, Finding

logger = logging.getLogger(__name__)
_FAILURE = "no safe conversion to float16 was found"


def convert_to_float16(survey: Survey, calibrate: Callable[[Survey], Calibration]) -> Proposal:
    if notice := _nothing_to_convert(survey):
        return Proposal([notice])
    calibration = calibrate(survey)
    magnitudes = Magnitudes(calibration.extremes)
    choice = _safe_choice(survey, calibration, magnitudes)
    findings: list[Finding] = [_conversion(survey, choice, calibration, magnitudes)]
    findings += survey.backend.float16_advice
    return Proposal(findings, _emitter(survey, choice, magnitudes))


def _nothing_to_convert(survey: Survey) -> str | None:
    facts, weights = survey.facts[survey.model.graph], Counter[ir.DataType | None]()
    for node in survey.model.graph.all_nodes():
        if kind(node) in LAYERS or is_lookup(node, facts):
            stored = filter(None, map(stored_tensor, operands(node)))
            weights[facts.dtype(node.outputs[0])] += 1 + sum(tensor.size for tensor in stored)
    if sum(weights[each] for each in HALF_TYPES) >= max(weights[FLOAT], 1):
        return "The model is in 16 bits already, so --float16 changes nothing."
    return (
        None if weights[FLOAT] else "The model has no float32 layers, so --float16 changes nothing."
    )


def _emitter(survey: Survey, choice: Choice, magnitudes: Magnitudes) -> Callable[[Edit], None]:
    facts = survey.facts[survey.model.graph]
    return lambda edit: edit.afterwards(
        lambda model: retype(model, edit, choice, facts, magnitudes)
    )


def _safe_choice(survey: Survey, calibration: Calibration, magnitudes: Magnitudes) -> Choice:
    """The first that stays close to the original; or else, the first that is usable."""
    chooser, tried = Chooser(survey, magnitudes), []
    for spreads in (True, False):
        choice = chooser.choose(spreads=spreads)
        if not any(kind(node) in LAYERS | {"Gather"} for node in choice.half_nodes):
            reasons = dict.fromkeys(each.reason for each in choice.kept.values())
            raise ConversionError(f"{_FAILURE}: every layer needs float32, {' or '.join(reasons)}")
        logger.info("Trying the conversion")
        fit = calibration.fit(_converted_copy(survey, choice, calibration))
        if fit.is_close:
            return choice
        tried.append((choice, fit.problem))
    for choice, problem in tried:
        if problem is None:
            return choice
    raise ConversionError(f"{_FAILURE}: {tried[-1][1]}")


def _converted_copy(survey: Survey, choice: Choice, calibration: Calibration) -> ir.Model:
    copier = Copier()
    trial = Survey(copy_of(survey.model, copier), survey.options)
    nodes = dict(zip(survey.model.graph.all_nodes(), trial.model.graph.all_nodes(), strict=True))
    magnitudes = Magnitudes({copier[value]: each for value, each in calibration.extremes.items()})
    emit = _emitter(trial, choice.carried_to(nodes, copier), magnitudes)
    return commit(trial, Proposal(emit=emit)).model


def _conversion(
    survey: Survey, choice: Choice, calibration: Calibration, magnitudes: Magnitudes
) -> Conversion:
    graph = survey.model.graph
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
        has_given_inputs=bool(survey.options.inputs),
    )


def prepare_for_float16(survey: Survey) -> Proposal:
    """Drop idle Casts, and what would crash onnxruntime or fail to load in float16.

    It fuses a written-out LayerNorm itself, and with Casts nearby, to a node of mixed types.
    """
    if _nothing_to_convert(survey):
        return Proposal()
    layer_norms = {name: list(map(_only_layer_norms, each)) for name, each in norms.RULES.items()}
    rules = merged_rules(layer_norms, idle.CASTS, products.TRANSPOSED)
    return rule_pass(rules, only_prepares=True)(survey)


def _only_layer_norms(rule: Rule) -> Rule:
    def narrowed(site: Site) -> Match | None:
        match = rule(site)
        return match if match and match.operator == "LayerNormalization" else None

    return narrowed
