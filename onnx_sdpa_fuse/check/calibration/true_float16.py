"""Run a model in true float16 arithmetic, on any machine."""

import math
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.calibration.extremes import RangeRecorder, Watched
from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.queries import data_sources, kind, operands, producers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

_LAYOUT = operators.REARRANGING | operators.CUTS | {"Expand"}
# A negative infinity is often a mask's. Out of these nodes it is not.
_SUMS = operators.MIXING
# These give infinities by design, as in `1 / (1 + exp(-x))`, or only pass them on.
_MAY_BE_INFINITE = {"Exp", "Div", "Reciprocal", "Neg", "Abs", "Where", "If", "Loop"}


class TrueFloat16:
    """Runs a model with its float16 values rounded as a GPU rounds them."""

    def __init__(self, model: ir.Model, provider: Provider, scratch: Path) -> None:
        """`model` is used up."""
        functions.inline(model)
        facts = analyses_of(model).main_facts
        values = [value for node in model.graph.all_nodes() for value in node.outputs]
        rounded = {
            value
            for value in (*model.graph.inputs, *values)
            if facts.dtype(value) == HALF.dtype and value not in facts.constants
            if kind(value.producer()) not in _LAYOUT
        }
        self._inputs = {node: operands(node) for node in producers(rounded)}
        # A product with a stored infinity is meant to be one, as where it stands for a Where.
        self._stored_infinities = {
            each
            for each in values
            if facts.dtype(each) == HALF.dtype and facts.number(each) == math.inf
        }
        self._recorder = RangeRecorder(model, Watched(rounded, rounded), provider, scratch)

    @staticmethod
    def of(model: ir.Model, provider: Provider, scratch: Path) -> "TrueFloat16":
        """Return a runner for a model that stays as it is."""
        return TrueFloat16(copy_of(model), provider, scratch)

    def run(self, feed: Feed) -> Feed:
        self._recorder.extremes.clear()
        return self._recorder.run(feed)

    def overflowing(self) -> ir.Node | None:
        """The first node that did in the last run."""
        extremes = self._recorder.extremes
        infinite = {value for value, each in extremes.items() if each.magnitude == math.inf}
        infinite |= self._stored_infinities
        for value, (above, _) in extremes.items():
            node = value.producer()
            if node is None or value not in infinite or kind(node) in _MAY_BE_INFINITE:
                continue
            is_first = not any(_is_infinite(each, infinite) for each in self._inputs[node])
            if is_first and (above == math.inf or kind(node) in _SUMS):
                return node
        return None


def _is_infinite(value: ir.Value, infinite: set[ir.Value]) -> bool:
    return not infinite.isdisjoint(walk([value], lambda each: data_sources(each, _LAYOUT)))
