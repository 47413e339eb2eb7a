"""A MoE node chooses its experts inside, from logits. So it is pinned through those."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.judging.cuts import Cut
from onnx_sdpa_fuse.graph.queries import (
    COPY_MARK,
    attribute,
    data_sources,
    input_with_role,
    kind,
    name_of,
    operand,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, Array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import HALF

_MIXTURES = (operators.MOE, operators.QUANTISED_MOE)
_KEEPING_LOGITS = operators.CASTS | operators.RESHAPES | {operators.GROUP_ROUTER}


class Router(NamedTuple):
    logits: Cut
    # Experts for each token. None for a MoEGroupRouter, which reads its logits in float32.
    chosen: int | None
    dtype: ir.DataType  # In which the node reads its logits.

    def decisive(self, logits: Array) -> Array:
        """Return `logits` with the losers far enough below the winners that rounding keeps both."""
        if self.chosen is None:
            return logits
        order = np.argsort(-logits, axis=-1, kind="stable")
        last = np.take_along_axis(logits, order[..., self.chosen - 1 : self.chosen], -1)
        below = last - 2 * self.dtype.eps * np.maximum(np.abs(last), HALF.dtype.tiny)
        is_winner = np.argsort(order, axis=-1) < self.chosen
        return np.where(is_winner, logits, np.minimum(logits, below)).astype(logits.dtype)


def find_routers(result: ir.Model, in_original: Container[str | None]) -> list[Router]:
    routers = {}  # The branches of a guard hold copies of one.
    for node in (each for each in result.graph.all_nodes() if kind(each) in _MIXTURES):
        same = list(walk([operand(node, 1)], lambda each: data_sources(each, _KEEPING_LOGITS)))
        names = (str(each.name).partition(COPY_MARK)[0] for each in same)
        if name := next((each for each in names if each in in_original), None):
            cut = Cut(name_of(node), name, FLOAT)
            is_grouped = any(produced_by(each, operators.GROUP_ROUTER) for each in same)
            floats = input_with_role(node, "scales") or operand(node, 2)
            chosen = None if is_grouped else attribute(node, "k", 1)
            routers[name] = Router(cut, chosen, floats.dtype or FLOAT)
    return list(routers.values())
