"""ArgMax, thresholds and rounding: a near tie may fall either way, however good a result is.

So the result is given the original's choices, and its own are judged by the original's scores:
by the score that it picked, or by how far a score would have to move to fall as it did.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.judging.cuts import Cut
from onnx_sdpa_fuse.check.judging.noise import inexact_values
from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    element_inputs,
    is_used,
    kind,
    name_of,
    outputs_with_role,
    record_of,
)
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, Array
from onnx_sdpa_fuse.precisions import PRECISIONS

# How far below and above an integer the scores lie that become it.
_REACHES = {"Floor": (0, 1), "Ceil": (1, 0), "Round": (0.5, 0.5)}
# Rounding turns a few near ties. Where more of the choices turn, the rule itself has changed.
_MOST_TURNED = 1 / 3


class Choice(NamedTuple):
    result: Cut
    scores: tuple[Cut, ...]
    # Takes the choices that were made, the original's, and the scores. Returns what to compare.
    judge: Callable[..., Array]


def find_choices(model: ir.Model, facts: Facts) -> list[Choice]:
    """Return the choices among scores that rounding can move, unlike positions or masks."""
    inexact = inexact_values(model, facts)
    return [
        choice
        for node in filter(facts.is_live, model.graph)
        for choice in _choices_of(node, inexact, facts)
    ]


def _choices_of(node: ir.Node, inexact: set[ir.Value], facts: Facts) -> Iterator[Choice]:
    floats = [each for each in element_inputs(node) if facts.dtype(each) in PRECISIONS]
    if inexact.isdisjoint(floats):
        return
    floats.sort(key=lambda each: each not in inexact)  # The score comes before its threshold.
    result, *_ = outputs_with_role(node, "choice") or node.outputs
    dtype = facts.dtype(result)
    if dtype is not None and is_used(result) and (judge := _judge_of(node, dtype)):
        scores = tuple(Cut(name_of(node), str(each.name), FLOAT) for each in floats)
        yield Choice(Cut(name_of(node), str(result.name), dtype), scores, judge)


def _judge_of(node: ir.Node, dtype: ir.DataType) -> Callable[..., Array] | None:
    is_cast = kind(node) in operators.CASTS
    if outputs_with_role(node, "choice"):
        return functools.partial(_picked, attribute(node, "axis", record_of(node).default_axis))
    if kind(node) in operators.COMPARISONS | {"Sign"} or (is_cast and dtype == BOOL):
        return _beyond_the_threshold
    if kind(node) in _REACHES:
        return functools.partial(_rounded, *_REACHES[kind(node)])
    return _truncated if is_cast and dtype.is_integer() else None


def _picked(axis: int, made: Array, wanted: Array, scores: Array) -> Array:
    return np.take_along_axis(
        scores, made if made.ndim == scores.ndim else np.expand_dims(made, axis), axis
    )


def _beyond_the_threshold(
    made: Array, wanted: Array, scores: Array, threshold: Array | float = 0.0
) -> Array:
    is_turned = made != wanted
    is_another_rule = is_turned.sum() > 1 + _MOST_TURNED * is_turned.size
    return np.where(is_turned, np.nan if is_another_rule else threshold, scores)


def _rounded(
    below: Array | float, above: Array | float, made: Array, wanted: Array, scores: Array
) -> Array:
    numbers = made.astype(np.float64)
    nearest = np.clip(scores, numbers - below, numbers + above)
    return _beyond_the_threshold(made, wanted, scores, nearest)


def _truncated(made: Array, wanted: Array, scores: Array) -> Array:
    return _rounded(made <= 0, made >= 0, made, wanted, scores)


def cuts_of_original(choices: Iterable[Choice]) -> list[Cut]:
    return [cut for each in choices for cut in (each.result, *each.scores)]


def by_their_scores(choices: Sequence[Choice], outputs: Feed, expected: Feed) -> Feed:
    """Return `outputs` with each choice replaced by the original's scores of what it picked."""
    judged = dict(outputs)
    for result, scores, judge in choices:
        made, wanted = outputs[result.output], expected[result.output]
        judged.pop(result.value, None)
        if made.shape == wanted.shape:  # Else they differ as they are.
            judged[result.output] = judge(made, wanted, *(expected[e.output] for e in scores))
    return judged
