"""Whether a model overflows float16, on any machine."""

import math
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.check.extremes import Meter
from onnx_sdpa_fuse.check.sessions import Feed
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, produced_by
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.base import Survey, commit
from onnx_sdpa_fuse.passes.expose import inline_functions

_LAYOUT = traits.REARRANGING | traits.CUTS | {"Expand"}
# A negative infinity is often a mask's. Out of these nodes it is not.
_SUMS = traits.CONTRACTIONS | {"Conv"}
# These give infinities by design, as in `1 / (1 + exp(-x))`, or only pass them on.
_MAY_BE_INFINITE = {"Exp", "Div", "Reciprocal", "Neg", "Abs", "Where", "If", "Loop"}


class TrueFloat16:
    """Runs a model with its float16 values rounded as a GPU rounds them."""

    def __init__(self, model: ir.Model, provider: str, scratch: Path) -> None:
        survey = Survey(model, Options())
        model = commit(survey, inline_functions(survey, always=True)).model
        facts = infer(model)[model.graph]

        def is_watched(value: ir.Value) -> bool:
            is_computed = value not in facts.fixed and kind(value.producer()) not in _LAYOUT
            return is_computed and facts.dtype(value) == ir.DataType.FLOAT16

        self._meter = Meter(model, is_watched, provider, scratch)

    def run(self, feed: Feed) -> Feed:
        self._meter.extremes.clear()
        return self._meter.run(feed)

    def overflowing(self) -> ir.Node | None:
        """The first node that did in the last run."""
        extremes = self._meter.extremes
        infinite = {value for value, each in extremes.items() if each.magnitude == math.inf}
        for value, (above, _) in extremes.items():
            node = value.producer()
            if node is None or value not in infinite or kind(node) in _MAY_BE_INFINITE:
                continue
            is_first = not any(_is_infinite(each, infinite) for each in operands(node))
            if is_first and (above == math.inf or kind(node) in _SUMS):
                return node
        return None


def _is_infinite(value: ir.Value, infinite: set[ir.Value]) -> bool:
    while node := produced_by(value, *_LAYOUT):
        value = operand(node)
    return value in infinite
