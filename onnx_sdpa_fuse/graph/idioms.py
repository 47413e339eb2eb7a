"""Fixed idioms, drawn as onnxscript patterns and matched with operands in either order."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import onnx_ir as ir
from onnxscript.rewriter import pattern

from onnx_sdpa_fuse.graph.queries import graph_of

# The argument `op` of a spelling, and the values that it passes around.
Pattern: TypeAlias = Any
Bindings: TypeAlias = dict[str, ir.Value]

# onnxscript's matchers keep their state between calls.
_MATCHING = threading.Lock()


class Idiom:
    """Each spelling is a function of `op` and named values that spells the idiom in one way.

    A spelling holds no numbers: its user checks the bound values on facts, with a tolerance that
    suits their type.
    """

    def __init__(self, *spellings: Callable[..., Pattern]) -> None:
        self._spellings = spellings

    @functools.cached_property
    def _patterns(self) -> list[pattern.Pattern]:
        rules = (pattern.RewriteRule(each, lambda op, **values: None) for each in self._spellings)
        return [commuted for rule in rules for commuted in rule.commute()]

    def matches(self, model: ir.Model, value: ir.Value) -> Iterator[Bindings]:
        """Each way in which the idiom computes `value`."""
        node = value.producer()
        for each in self._patterns if node else ():
            assert node is not None
            with _MATCHING:
                found = each.match(model, graph_of(node), node, check_nodes_are_removable=False)
            if found:
                yield dict(found.bindings)
