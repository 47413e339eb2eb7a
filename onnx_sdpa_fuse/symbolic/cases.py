"""The algebra of case distinctions in which the elements of a mask are described."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Polynomial, Shape, Size

_MOST_CASES = 256
_MOST_TRIED = 16 * _MOST_CASES
# The outcome of reading an element that is neither 0 nor 1.
OTHER = -1


@dataclass(frozen=True)
class Read:
    """An element that only the run decides."""

    value: ir.Value
    index: Shape


# A polynomial asks "is this at least 0?", with the outcomes 1 and 0.
Question: TypeAlias = Polynomial | Read
# A number, an exact integer expression, or None for unknown.
Leaf: TypeAlias = float | Polynomial | None


class Case(NamedTuple):
    answers: dict[Question, int]
    leaf: Leaf


# Together the cases cover every possibility; some of them may be impossible.
Cases: TypeAlias = list[Case]


def always(leaf: Leaf) -> Cases:
    return [Case({}, leaf)]


def not_negative(size: Size) -> Cases:
    if sizes.at_most(0, size):
        return always(1)
    if isinstance(size, int) or sizes.at_most(size, -1):
        return always(0)
    # One spelling for a question and its negation, so that the two cannot both hold.
    _, count = max(size.terms.items(), key=lambda term: [atom.serial for atom in term[0]])
    question, yes = (size, 1) if count > 0 else (-size - 1, 0)
    assert isinstance(question, Polynomial)
    return [Case({question: yes}, 1), Case({question: 1 - yes}, 0)]


def _agree(first: dict[Question, int], second: dict[Question, int]) -> bool:
    return not (first and second) or first | second == second | first


def combinations(*parts: Cases) -> list[tuple[dict[Question, int], list[Leaf]]]:
    """Each way to take one case of every part without contradiction."""
    if math.prod(map(len, parts)) > _MOST_TRIED:
        raise UnprovenError("the mask has too many cases")
    found: list[tuple[dict[Question, int], list[Leaf]]] = [({}, [])]
    for part in parts:
        found = [
            (answers | case.answers, [*leaves, case.leaf])
            for answers, leaves in found
            for case in part
            if _agree(answers, case.answers)
        ]
    return found


def bind(function: Callable[..., Cases], *parts: Cases) -> Cases:
    """Apply a function that may itself distinguish cases to the leaves of `parts`."""
    result: Cases = []
    tried = 0
    for answers, leaves in combinations(*parts):
        tried += len(outcomes := function(*leaves))
        result += [Case(answers | more, leaf) for more, leaf in outcomes if _agree(answers, more)]
        if len(result) > _MOST_CASES or tried > _MOST_TRIED:
            raise UnprovenError("the mask has too many cases")
    leaves_seen = {case.leaf for case in result}
    return (
        always(leaves_seen.pop()) if len(leaves_seen) == 1 and None not in leaves_seen else result
    )


def apply(function: Callable[..., Leaf], *parts: Cases) -> Cases:
    return bind(lambda *leaves: always(function(*leaves)), *parts)


def choose(condition: Cases, yes: Cases, no: Cases) -> Cases:
    return bind(lambda leaf: always(None) if leaf is None else yes if leaf else no, condition)


def exact(leaf: Leaf) -> Size | None:
    """The leaf as an integer expression, if it is one."""
    if isinstance(leaf, float):
        return int(leaf) if leaf.is_integer() else None
    return leaf
