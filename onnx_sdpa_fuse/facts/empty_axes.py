"""Which dimensions of a model's inputs may be 0: the lengths of caches.

A cache is an input that is joined to something else before any product reads it. To find those
takes shapes, and shapes depend on what may be empty, so a cheap guess comes first.
"""

from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, data_sources, kind, operands
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Derived, Size, Symbol

InputAxis: TypeAlias = tuple[ir.Value, int]

_ANONYMOUS = (None, "", "?", "None", "-1", "unk", "unknown")
_NEEDING_TOKENS = operators.MIXING | operators.NORMS | operators.ATTENTIONS


def dimension_name(value: ir.Value, axis: int) -> str:
    """Return "?" for a dimension without a name."""
    assert value.shape is not None
    dim = value.shape[axis]
    return "?" if isinstance(dim, int) or dim.value in _ANONYMOUS else str(dim.value)


def guessed(graph: ir.Graph) -> set[InputAxis]:
    """Return the axes along which a Concat appends to an input, or to a copy of it."""
    found = set()
    for value in (each for each in graph.inputs if each.shape):
        for node, index in value.uses():
            if kind(node) == "Concat" and index < len(node.inputs) - 1:
                axis = attribute(node, "axis") % len(value.shape or ())
                found.update([(value, axis)] if _is_dynamic(value, axis) else [])
    return found


def _is_dynamic(value: ir.Value, axis: int) -> bool:
    dim = value.shape and value.shape[axis]
    return not isinstance(dim, int) or dim <= 0


def found(graph: ir.Graph, facts: dict[ir.Graph, Facts]) -> set[InputAxis]:
    nodes = [(node, known) for each, known in facts.items() for node in each if known.is_live(node)]
    needed = {
        symbol for pair in nodes if kind(pair[0]) in _NEEDING_TOKENS for symbol in _factors(*pair)
    }
    concats = (_joined_lengths(*pair) for pair in nodes if kind(pair[0]) == "Concat")
    optional = {sizes.of(symbol) for lengths in concats for symbol in _optional(lengths, needed)}
    shapes = {
        value: facts[graph].shape(value) for value in graph.inputs if facts[graph].has_shape(value)
    }
    return {
        (v, axis) for v, shape in shapes.items() for axis, e in enumerate(shape) if e in optional
    }


def _joined_lengths(node: ir.Node, facts: Facts) -> list[Size]:
    shapes = [facts.shape(value) for value in operands(node) if facts.has_shape(value)]
    axis = attribute(node, "axis")
    return [shape[axis] for shape in shapes if -len(shape) <= axis < len(shape)]


def _optional(lengths: list[Size], needed: set[Symbol]) -> list[Symbol]:
    """Where any part could be the cache, the last one is taken for the new tokens."""
    atoms = map(sizes.as_atom, lengths)
    free = [each for each in atoms if isinstance(each, Symbol) and not each.is_element]
    free = [each for each in free if each not in needed]
    return free[:-1] if len(free) == len(lengths) else free


def _factors(node: ir.Node, facts: Facts) -> Iterator[Symbol]:
    """The symbols which, if they were 0, would leave `node` with nothing to read."""
    values = operands(node)[:2]
    if kind(node) == "Conv":  # It may read a state, and then the new tokens.
        values += data_sources(values[0], ["Concat"])[-1:]
    for value in values:
        for size in facts.shape(value) if facts.has_shape(value) else ():
            yield from _factors_of(size)


def _factors_of(size: Size) -> Iterator[Symbol]:
    """A sum has none, also within a derived size such as `broadcast(new, total - past)`."""
    terms = sizes.terms(size)
    for atom in next(iter(terms)) if len(terms) == 1 else ():
        if isinstance(atom, Symbol):
            yield atom
        elif isinstance(atom, Derived):
            yield from (symbol for each in atom.arguments for symbol in _factors_of(each))
