"""A MoE node chooses its experts inside, from logits. So it is pinned through those."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.judging.cuts import Cut, values_to_cut
from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.graph.queries import (
    COPY_MARK,
    attribute,
    data_results,
    data_sources,
    kind,
    name_of,
    operand,
    produced_by,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64, Array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

_MIXTURES = (operators.MOE, operators.QUANTISED_MOE)
_KEEPING_NUMBERS = operators.CASTS | operators.RESHAPES


class Router(NamedTuple):
    logits: Cut
    # Experts for each token. None for a MoEGroupRouter, which reads its logits in float32.
    chosen: int | None
    dtype: ir.DataType  # In which the node reads its logits.
    choices: Cut | None = None  # The original's.

    def decisive(self, exposed: Feed) -> Array:
        """Return the logits, with the losers so far below the winners that rounding keeps both."""
        logits = exposed[self.logits.output]
        if self.chosen is None:
            return logits
        order = np.argsort(-self._with_ties_broken(logits, exposed), axis=-1, kind="stable")
        last = np.take_along_axis(logits, order[..., : self.chosen], -1).min(-1, keepdims=True)
        below = last - 2 * self.dtype.eps * np.maximum(np.abs(last), HALF.dtype.tiny)
        is_winner = np.argsort(order, axis=-1) < self.chosen
        return np.where(is_winner, logits, np.minimum(logits, below)).astype(logits.dtype)

    def _with_ties_broken(self, logits: Array, exposed: Feed) -> Array:
        """The original may rank rounded scores. Its choices count only within that rounding."""
        choices = exposed[self.choices.output] if self.choices else None
        if choices is None or choices.size * logits.shape[-1] != logits.size * choices.shape[-1]:
            return logits
        is_chosen = np.zeros(logits.shape, bool)
        by_row = choices.reshape(*logits.shape[:-1], choices.shape[-1])
        np.put_along_axis(is_chosen, by_row % logits.shape[-1], True, -1)
        return np.asarray(logits + is_chosen * 2 * self.dtype.eps * np.maximum(np.abs(logits), 1))


def find_routers(result: ir.Model, original: ir.Model) -> list[Router]:
    in_original, routers = values_to_cut(original), {}  # A guard's branches hold copies of one.
    facts = functools.cache(lambda: analyses_of(result).main_facts)
    through = _KEEPING_NUMBERS | {operators.GROUP_ROUTER, "Min"}
    for node in (each for each in result.graph.all_nodes() if kind(each) in _MIXTURES):
        same = list(walk([operand(node, 1)], lambda each: data_sources(each, through)))
        names = (str(each.name).partition(COPY_MARK)[0] for each in same)
        if (name := next((each for each in names if each in in_original), None)) is None:
            continue
        logits = Cut(name_of(node), name, FLOAT)
        if any(produced_by(each, operators.GROUP_ROUTER) for each in same):
            routers[name] = Router(logits, None, FLOAT)
            continue
        dtype = facts().dtype(node.outputs[0]) or FLOAT
        ranking = _ranking_after(in_original[name])
        choices = None
        if ranking is not None and (ids := str(ranking.outputs[1].name)) in in_original:
            choices = Cut(name_of(ranking), ids, INT64)
        routers[name] = Router(logits, attribute(node, "k", 1), dtype, choices)
    return list(routers.values())


def _ranking_after(logits: ir.Value) -> ir.Node | None:
    scores = walk([logits], lambda each: data_results(each, _KEEPING_NUMBERS | {"Softmax"}))
    return next((node for each in scores for node in readers(each) if kind(node) == "TopK"), None)
