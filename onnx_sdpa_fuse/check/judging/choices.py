"""TopK and ArgMax: a near tie may fall either way, however good a conversion is.

So the result is given the original's choices, and its own are judged by the scores they pick.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.check.judging.cuts import Cut
from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_used,
    name_of,
    operand,
    outputs_with_role,
    record_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64
from onnx_sdpa_fuse.precisions import PRECISIONS


class Choice(NamedTuple):
    indices: Cut
    scores: Cut
    axis: int


def find_choices(model: ir.Model, facts: Facts) -> list[Choice]:
    found = []
    for node in filter(facts.is_live, model.graph):
        for indices in filter(is_used, outputs_with_role(node, "choice")):
            scores, name = operand(node), name_of(node)
            if facts.dtype(scores) in PRECISIONS and scores.producer():
                axis = attribute(node, "axis", record_of(node).default_axis)
                cuts = Cut(name, str(indices.name), INT64), Cut(name, str(scores.name), FLOAT)
                found.append(Choice(*cuts, axis))
    return found


def cuts_of_original(choices: Iterable[Choice]) -> list[Cut]:
    cuts = (cut for each in choices for cut in (each.indices, each.scores))
    return list({cut.value: cut for cut in cuts}.values())


def by_their_scores(choices: Iterable[Choice], outputs: Feed, expected: Feed) -> Feed:
    """Return `outputs` with each choice replaced by the original's scores of what it picked."""
    judged = dict(outputs)
    for indices, scores, axis in choices:
        table, picks = expected[scores.output], outputs[indices.output]
        picks = picks if picks.ndim == table.ndim else np.expand_dims(picks, axis)
        judged.pop(scores.output, None)
        judged.pop(indices.value, None)
        judged[indices.output] = np.take_along_axis(table, picks, axis)
    return judged
