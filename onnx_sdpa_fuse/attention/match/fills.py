"""Masks that replace scores, restated as masks that are added to them.

The two differ in a row without a visible key: replaced scores are all alike, while added-to scores
keep their order, unless the added value is so low that rounding wipes them out. They also differ
where all visible scores are as low as the fill. If that can happen, the keys get twins.
"""

import dataclasses
import math

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Twins
from onnx_sdpa_fuse.attention.match.hiding import later_factor
from onnx_sdpa_fuse.attention.match.scores import Scores
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import ABSORBING, HIDING, Add, BiasStep, Scale, Select
from onnx_sdpa_fuse.graph.queries import label
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.precisions import NARROW_TYPES, PRECISIONS, SHORT_TYPES
from onnx_sdpa_fuse.symbolic import sizes


def other_hiding_step(scores: Scores, position: int) -> int | None:
    """A step besides the one at `position` that may hide keys or undo its hiding.

    A bias that the model computes counts as part of the scores, which are not that low.
    """
    for other, step in enumerate(scores.bias):
        if other == position or (isinstance(step, Select) and step.fill == -math.inf):
            continue
        if isinstance(step, Select) or (isinstance(step, Scale) and other > position):
            return other
        if isinstance(step, Add) and not step.is_position_bias:
            found = scores.masks.cases([step], scores.geometry.shape, reads_inputs=True)
            if any(hides(case.leaf) or (case.leaf is None and case.answers) for case in found):
                return other
    return None


def as_added(scores: Scores, dtype: ir.DataType) -> tuple[tuple[BiasStep, ...], Twins | None]:
    """Return the bias with every fill low enough to wipe out its score, or else with twins."""
    steps = list(scores.bias)
    twinned = scores.twins.masks if scores.twins else ()
    mild = []
    for position, step in enumerate(steps):
        if not isinstance(step, Select) or step.fill == -math.inf or step in twinned:
            continue
        factor, origin = later_factor(scores, position), scores.origins[position]
        if step.fill * factor > HIDING:
            raise Refusal(origin, f"The fill of {label(origin)} is scaled too high to hide a key.")
        if step.fill * factor > scores.hiding.level:
            mild.append(origin)
        if step.fill * factor > ABSORBING:
            if dtype not in NARROW_TYPES:
                _check_stands_alone(scores, position)
            # float16 cannot absorb, and needs headroom so that a row of fills stays finite.
            fill = PRECISIONS[dtype].mask_floor if dtype in SHORT_TYPES else ABSORBING / factor
            steps[position] = dataclasses.replace(step, fill=fill)
    if not mild:
        return tuple(steps), scores.twins
    if scores.twins or scores.second_mask:
        raise Refusal(mild[0], f"The fill of {label(mild[0])} is too mild beside a second mask.")
    selections = (step for step in scores.bias if isinstance(step, Select))
    return tuple(scores.bias), Twins(tuple(each for each in selections if each.fill > -math.inf))


def _check_stands_alone(scores: Scores, position: int) -> None:
    """A mild fill can be lowered only if no other term competes with it in an empty row."""
    steps = scores.bias
    masking = [at for at, step in enumerate(steps) if not isinstance(step, Scale)]
    span = steps[masking[0] : masking[-1] + 1]
    if len({step.fill if isinstance(step, Select) else None for step in span}) == 1:
        return
    if all(_is_zero_or_far_lower(scores, steps[at]) for at in masking if at != position):
        return
    alone = scores.masks.meaning((steps[position],), scores.geometry.shape, False)
    has_no_empty_row = (
        alone.band and sizes.at_most(0, alone.band.offset or 0) and not alone.token_masks
    )
    is_last = position == masking[-1] and scores.sink is None
    if other_hiding_step(scores, position) is not None or not (is_last or has_no_empty_row):
        origin = scores.origins[position]
        raise Refusal(
            origin,
            f"{label(origin)} fills with a value that another mask or bias can rival, which no"
            " added mask reproduces in a fully masked row. Fill with -inf or the lowest float.",
        )


def _is_zero_or_far_lower(scores: Scores, step: BiasStep) -> bool:
    """Such a mask outranks the fill, and wipes it out, as much after lowering as before."""
    leaves = scores.masks.values(step, scores.geometry.shape)
    is_far = [isinstance(leaf, float) and leaf <= ABSORBING * 1e8 for leaf in leaves]
    return any(is_far) and all(far or leaf == 0 for far, leaf in zip(is_far, leaves, strict=True))
