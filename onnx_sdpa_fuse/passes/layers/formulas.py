"""Elementwise arithmetic multiplied out, so that every spelling of a formula reads the same."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import reduction_behind, trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    kind,
    label,
    operand,
    operands,
    produced_by,
    producers,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import NARROW_TYPES, PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Site
from onnx_sdpa_fuse.symbolic import sizes

_MOST_NODES = 40
_MOST_MARKS = 2  # A LayerNorm has a mean and a variance.
_MOST_TERMS = 24
_CANCELLING = 0.01  # A term that shrinks to this share of itself has cancelled.
_FUNCTIONS = ("Erf", "Tanh", "Sigmoid", "Sqrt")
_STEPS = (
    operators.CASTS
    | operators.RESHAPES
    | {*_FUNCTIONS, "Identity", "Expand", "Neg", "Reciprocal", "ReduceMean", "ReduceSum"}
    | {"Add", "Sub", "Mul", "Div", "Pow", "Max"}
)


@dataclass(frozen=True)
class Call:
    """One of `_FUNCTIONS`, "Rsqrt", "Relu", or "Mean" along the axes of the expansion."""

    function: str
    argument: Formula


Atom: TypeAlias = ir.Value | Call
Term: TypeAlias = frozenset[tuple[Atom, int]]  # Atoms and their powers.


@dataclass(frozen=True)
class Formula:
    """A sum of terms, each with its coefficient."""

    items: frozenset[tuple[Term, float]]

    @staticmethod
    def sum_of(items: Iterable[tuple[Term, float]]) -> Formula:
        total: dict[Term, float] = defaultdict(float)
        for term, coefficient in items:
            total[term] += coefficient
        if len(total) > _MOST_TERMS or not all(map(math.isfinite, total.values())):
            raise UnprovenError("the formula is too long, or not finite")
        return Formula(frozenset(item for item in total.items() if item[1]))

    @staticmethod
    def of(item: Atom | float) -> Formula:
        if isinstance(item, ir.Value | Call):
            return Formula.sum_of([(frozenset({(item, 1)}), 1.0)])
        return Formula.sum_of([(frozenset(), item)])

    def __add__(self, other: Formula) -> Formula:
        return Formula.sum_of([*self.items, *other.items])

    def __sub__(self, other: Formula) -> Formula:
        return self + other * -1

    def __mul__(self, other: Formula | float) -> Formula:
        factor = other if isinstance(other, Formula) else Formula.of(other)
        return Formula.sum_of(
            (frozenset((Counter(dict(one)) + Counter(dict(two))).items()), a * b)
            for (one, a), (two, b) in itertools.product(self.items, factor.items)
        )

    @property
    def atoms(self) -> set[Atom]:
        return {atom for term, _ in self.items for atom, _ in term}

    def calls(self, *functions: str) -> list[Call]:
        return [
            each for each in self.atoms if isinstance(each, Call) and each.function in functions
        ]

    def split(self, *atoms: Atom) -> tuple[Formula, Formula]:
        """`first * product(atoms) + second`, where `first` takes all that it can."""
        wanted = frozenset((atom, 1) for atom in atoms)
        first = Formula.sum_of((term - wanted, c) for term, c in self.items if wanted <= term)
        return first, Formula.sum_of(item for item in self.items if not wanted <= item[0])

    @property
    def constant(self) -> float:
        return dict(self.items).get(frozenset(), 0.0)

    def is_close(self, other: Formula, tolerance: float) -> bool:
        own, others = dict(self.items), dict(other.items)
        return own.keys() == others.keys() and all(
            math.isclose(own[term], others[term], rel_tol=tolerance) for term in own
        )


class Expansion:
    """The formula of a value in terms of `source`, numbers and stored tensors."""

    def __init__(self, result: ir.Value, source: ir.Value, facts: Facts) -> None:
        self._facts, self.source = facts, facts.original(source)
        self._result = result
        self._known: dict[ir.Value, Formula] = {}
        self._types = {facts.dtype(source), facts.dtype(result)}
        self.axes: tuple[int, ...] | None = None  # Of its means.
        self.x = Formula.of(self.source)
        self.formula = self._expand(result)
        if facts.shape(result) != facts.shape(source) or not self._types <= PRECISIONS.keys():
            raise UnprovenError("the formula broadcasts its input, or is not in 16 or 32 bits")
        if any(map(self._is_earlier_end, self._known)):
            raise UnprovenError("others read the formula before its end")

    def _is_earlier_end(self, value: ir.Value) -> bool:
        """Such as a norm that goes both into a residual and, scaled, into a layer."""
        formula = self._known[value]
        is_applied = self.source in formula.atoms and formula.calls(*_FUNCTIONS, "Rsqrt")
        if value is self._result or not is_applied:
            return False
        users = (node for node in readers(value) if self._facts.is_live(node))
        return value.is_graph_output() or any(n.outputs[0] not in self._known for n in users)

    @property
    def tolerance(self) -> float:
        return max(PRECISIONS[dtype].formula_tolerance for dtype in self._types)

    def replaced(
        self,
        title: str,
        operator: str,
        compute: Callable[[Builder, ir.Value, ir.DataType], ir.Value],
    ) -> Match:
        """By `compute(builder, source, its type)`; in float32 if the result has another type."""
        before, after = self._facts.dtype(self.source), self._facts.dtype(self._result)
        assert after is not None
        dtype = after if before == after else FLOAT

        def emit(builder: Builder) -> list[ir.Value]:
            source = self.source if before == dtype else builder.cast(self.source, dtype)
            value = compute(builder, source, dtype)
            return [value if dtype == after else builder.cast(value, after)]

        # A Cast of the source may be shared with another formula.
        inner = [value for value, each in self._known.items() if each.atoms - {self.source}]
        return Match(
            title,
            operator,
            [self._result],
            emit,
            [v for v in inner if v not in self._facts.constants],
            dtype=dtype,
        )

    def _expand(self, value: ir.Value) -> Formula:
        if self._facts.original(value) is self.source:
            return self.x
        if value not in self._known:
            self._known[value] = Formula.of(0)  # Counts towards the limit from now on.
            self._known[value] = self._of_new(value)
        return self._known[value]

    def _of_new(self, value: ir.Value) -> Formula:
        facts, node = self._facts, value.producer()
        if (number := facts.number(value)) is not None:
            return Formula.of(number)
        if value in facts.constants:
            return Formula.of(value)
        if (
            node is None
            or len(self._known) > _MOST_NODES
            or facts.dtype(value) not in (FLOAT, *self._types)
        ):
            raise UnprovenError(f"'{value.name}' is no function of the input alone")
        if kind(node) in operators.REDUCTIONS | operators.RESHAPES | {"Expand"}:
            return self._of_reduction(value)
        first, *others = map(
            self._expand, operands(node)[: 1 if kind(node) in operators.POINTWISE else None]
        )
        return _applied(node, first, others)

    def _of_reduction(self, value: ir.Value) -> Formula:
        traced = trace(value, self._facts)
        if not produced_by(traced.passed[0], *operators.REDUCTIONS):
            return self._of_broadcast(value)
        node, axes = reduction_behind(value, self._facts)
        shape = self._facts.shape(operand(node))
        count = sizes.product(shape[axis] for axis in axes)
        is_mean = kind(node) in ("ReduceMean", "ReduceSum") and shape == self._facts.shape(
            self.source
        )
        if not is_mean or not isinstance(count, int) or self.axes not in (None, axes):
            raise UnprovenError(f"{label(node)} is no mean over the same fixed axes")
        self.axes = axes
        return mean(self._expand(operand(node))) * (count if kind(node) == "ReduceSum" else 1)

    def _of_broadcast(self, value: ir.Value) -> Formula:
        """A layout step that only spells out how its input broadcasts."""
        node, shape = value.producer(), self._facts.shape(self.source)
        assert node is not None
        own = self._facts.view(operand(node))
        if trace(value, self._facts, stop=operand(node)).view.expand(shape) != own.expand(shape):
            raise UnprovenError(f"{label(node)} moves the elements of a formula")
        return self._expand(operand(node))


def mean(formula: Formula) -> Formula:
    """What is itself a mean is the same throughout a row, and moves out of the sum."""
    total = Formula.of(0)
    for term, coefficient in formula.items:
        outside = frozenset(each for each in term if _is_mean(each[0]))
        inside = Formula.sum_of([(term - outside, 1.0)])
        factor = Formula.of(Call("Mean", inside) if term - outside else 1)
        total += Formula.sum_of([(outside, coefficient)]) * factor
    return total


def _is_mean(atom: Atom) -> bool:
    return isinstance(atom, Call) and atom.function == "Mean"


def _applied(node: ir.Node, first: Formula, others: list[Formula]) -> Formula:
    match kind(node), others:
        case "Cast" | "CastLike" | "Identity", _:
            return first
        case "Neg", _:
            return first * -1
        case "Reciprocal", _:
            return _inverse(first)
        case name, _ if name in _FUNCTIONS:
            return Formula.of(Call(name, first))
        case "Add", [second]:
            return _sum(node, first, second)
        case "Sub", [second]:
            return _sum(node, first, second * -1)
        case "Mul", [second]:
            return first * second
        case "Div", [second]:
            return first * _inverse(second)
        case "Pow", [second] if not second.atoms:
            return _power(first, second.constant)
        case "Max", [second] if not (first.items and second.items):
            return Formula.of(Call("Relu", first + second))
    raise UnprovenError(f"{label(node)} is no part of a known formula")


def _sum(node: ir.Node, first: Formula, second: Formula) -> Formula:
    """A term that cancels has rounded the others, and `(x + 2**23) - 2**23` does so on purpose."""
    total = first + second
    left = dict(total.items)
    for term, coefficient in (*first.items, *second.items):
        if abs(left.get(term, 0.0)) < abs(coefficient) * _CANCELLING:
            raise UnprovenError(f"{label(node)} takes away what an earlier node added")
    return total


def _power(base: Formula, exponent: float) -> Formula:
    if exponent in (0.5, -0.5):
        return Formula.of(Call("Sqrt" if exponent > 0 else "Rsqrt", base))
    if exponent not in (2, 3):
        raise UnprovenError("the power is no square, cube or root")
    return base * base * (base if exponent == 3 else 1)


def _inverse(formula: Formula) -> Formula:
    if not formula.atoms and formula.constant:
        return Formula.of(1 / formula.constant)
    for root in formula.calls("Sqrt"):
        if formula == Formula.of(root):
            return Formula.of(Call("Rsqrt", root.argument))
    raise UnprovenError("the divisor is no number or root")


def _formula_inputs(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """Return the run-time inputs of the step of a formula that gives `value`."""
    node = value.producer()
    inputs = operands(node) if node and kind(node) in _STEPS else []
    return [each for each in inputs if each not in facts.constants and facts.raw(each).data is None]


def upstream(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """Return the run-time values that `value` is computed from by a formula, the nearest first."""
    return list(
        itertools.islice(walk([value], lambda each: _formula_inputs(each, facts)), _MOST_NODES)
    )


def _depends_only_on(result: ir.Value, source: ir.Value, facts: Facts) -> bool:
    """Whether every way back from `result` ends at `source`. This is cheaper than multiplying."""
    source = facts.original(source)

    def earlier(value: ir.Value) -> list[ir.Value]:
        return [
            each for each in _formula_inputs(value, facts) if facts.original(each) is not source
        ]

    for count, value in enumerate(walk([result], earlier)):
        if count > _MOST_NODES or kind(value.producer()) not in _STEPS:
            return False
    return True


def expansions(result: ir.Value, marks: Container[str], facts: Facts) -> Iterator[Expansion]:
    """Yield the formulas of `result` in each value before a nearby node of a kind in `marks`.

    Where that value is cast up from 16 bits, the formula is in the 16-bit value.
    """
    nearest = producers(upstream(result, facts))
    marked = itertools.islice((node for node in nearest if kind(node) in marks), _MOST_MARKS)
    for source in dict.fromkeys(v for node in marked for v in upstream(operand(node), facts)):
        cast = produced_by(source, *operators.CASTS)
        is_widened = cast is not None and facts.dtype(operand(cast)) in NARROW_TYPES
        if not is_widened and _depends_only_on(result, source, facts):
            with contextlib.suppress(UnprovenError):  # `left_over` speaks for all that fail.
                yield Expansion(result, source, facts)


def left_over(idiom: str) -> Callable[[Site], None]:
    """Return a rule for the telltale node of an idiom. It runs only if no match took that node."""

    def explain(site: Site) -> None:
        site.facts.shape(
            site.result
        )  # Raises if the rank is unknown, which is the likeliest cause.
        raise UnprovenError(
            f"the nodes around it do not multiply out to {idiom}, or others read their steps"
        )

    return explain
