"""Fixed idioms, drawn as onnxscript patterns and matched with operands in either order."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import onnx_ir as ir
from onnxscript.rewriter import pattern

from onnx_sdpa_fuse.graph.queries import graph_of

# The argument `op` of a drawing, and the values that it passes around.
Drawing: TypeAlias = Any
Bindings: TypeAlias = dict[str, ir.Value]

# onnxscript's matchers keep their state between calls.
_MATCHING = threading.Lock()


def either(*choices: Drawing) -> Drawing:
    return pattern.OrValue(list(choices))


class Idiom:
    """Decorates a function of `op` and named values that draws the idiom.

    A drawing holds no numbers: its user checks the bound values on facts, with a tolerance that
    suits their type.
    """

    def __init__(self, draw: Callable[..., Drawing]) -> None:
        self._draw = draw

    @functools.cached_property
    def _patterns(self) -> list[pattern.Pattern]:
        rule = pattern.RewriteRule(self._draw, lambda op, **values: None)
        return list(rule.commute())

    def matches(self, model: ir.Model, value: ir.Value) -> Iterator[Bindings]:
        """Each way in which the idiom computes `value`."""
        node = value.producer()
        if node is None:
            return
        for each in self._patterns:
            with _MATCHING:
                found = each.match(model, graph_of(node), node, check_nodes_are_removable=False)
            if found:
                yield dict(found.bindings)
