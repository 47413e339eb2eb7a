"""The equal sizes that the edits of a graph assume. It keeps them until they are checked."""

from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.facts.empty_axes import InputAxis, dimension_name
from onnx_sdpa_fuse.facts.infer import ModelFacts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.symbolic.sizes import Symbol

_KEY = "onnx_sdpa_fuse.assumed"

# An input's name and an axis of it. Unlike a value, that also holds in a copy of the model.
_Place: TypeAlias = tuple[str | None, int]


def note(facts: ModelFacts) -> None:
    for graph, known in facts.items():
        pairs = [(_place(first), _place(second)) for first, second in known.equalities.assumed]
        graph.meta[_KEY] = tuple(dict.fromkeys((*graph.meta.get(_KEY, ()), *pairs)))


def _place(symbol: Symbol) -> _Place:
    assert symbol.source is not None
    return symbol.source.name, symbol.position


def noted(graph: ir.Graph, model: ir.Model) -> list[tuple[InputAxis, InputAxis]]:
    """Return the pairs whose sizes are still open. A shared cache has fixed those of its pasts."""
    inputs = {value.name: value for value in model.graph.inputs}
    pairs = [((inputs[a], i), (inputs[b], j)) for (a, i), (b, j) in graph.meta.get(_KEY, ())]
    return [pair for pair in pairs if any(dimension_name(*each) != "?" for each in pair)]


def forget(model: ir.Model) -> None:
    for graph, _ in queries.all_graphs(model.graph):
        graph.meta.pop(_KEY, None)
