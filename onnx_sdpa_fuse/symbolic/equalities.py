"""Equalities between sizes that hold in every run that the model survives."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Atom, Derived, Size, Symbol

_MOST_NESTING = 40


class Equalities:
    """Rewrites sizes to one spelling. A subgraph gets a copy: it may never run."""

    def __init__(self, outer: Equalities | None = None) -> None:
        self._learned: dict[Atom, Size] = dict(outer._learned) if outer else {}
        self._not_negative: list[Size] = list(outer._not_negative) if outer else []
        # For a broadcast, the sizes that it has taken in later without growing.
        self._absorbed: dict[Atom, tuple[Size, ...]] = dict(outer._absorbed) if outer else {}
        # Those that nothing proves. A result that rests on them must check them as it runs.
        self.assumed: list[tuple[Symbol, Symbol]] = []
        self._resolved: dict[Atom, Size] = {}
        # Answers that rest on `resolve`, for its callers. It is emptied when more is learned.
        self.answers: dict[Hashable, Any] = {}

    def about(self, symbols: set[Symbol]) -> Equalities:
        """Return what is known here about `symbols` alone."""
        known = Equalities()
        known._learned = {
            atom: size
            for atom, size in self._learned.items()
            if sizes.symbols(sizes.of(atom)) | sizes.symbols(size) <= symbols
        }
        known._not_negative = [e for e in self._not_negative if sizes.symbols(e) <= symbols]
        known.assumed = list(self.assumed)
        return known

    def resolve(self, size: Size, depth: int = 0) -> Size:
        if isinstance(size, int) or not self._learned:
            return size
        if depth > _MOST_NESTING:
            return size
        if size not in self.answers:
            found = {atom: self._resolve_atom(atom, depth + 1) for atom in sizes.atoms(size)}
            is_same = all(new == sizes.of(atom) for atom, new in found.items())
            self.answers[size] = size if is_same else sizes.substitute(size, found.__getitem__)
        resolved: Size = self.answers[size]
        return resolved

    def _resolve_atom(self, atom: Atom, depth: int) -> Size:
        if atom not in self._resolved:
            size: Size = sizes.of(atom)
            if atom in self._learned:
                size = self.resolve(self._learned[atom], depth)
            elif isinstance(atom, Derived):
                first, second = (self.resolve(each, depth) for each in atom.arguments)
                if atom.operation == "min" and self._within_limit(first, second):
                    size = first
                elif atom.operation == "min" and self._within_limit(second, first):
                    size = second
                elif (first, second) != atom.arguments:
                    size = self.resolve(sizes.derive(atom.operation, first, second), depth)
            self._resolved[atom] = size
        return self._resolved[atom]

    def _within_limit(self, size: Size, limit: Size) -> bool:
        return any(sizes.at_most(slack, limit - size) for slack in self._not_negative)

    def equate(self, first: Size, second: Size) -> None:
        """Record that a node fails unless the two are equal."""
        first, second = self.resolve(first), self.resolve(second)
        if first == second:
            return
        for one, other in ((first, second), (second, first)):
            atom = sizes.as_atom(one)
            if isinstance(atom, Derived) and atom.operation == "quotient":
                self.equate(atom.arguments[0], other * atom.arguments[1])
            if self._learn_broadcasts(one, other):
                return
        difference = self.resolve(first - second)
        reduced = sizes.divide_exactly(difference, sizes.common_factor(difference))
        if reduced is not None:
            self._solve(reduced)

    def replace(self, unknown: Size, size: Size) -> None:
        """Record that the two are equal, and that `size` is the one to be spelled out."""
        if (atom := sizes.as_atom(unknown)) is not None and unknown != size:
            self._learn(atom, size)

    def assume(self, first: Symbol, second: Symbol) -> None:
        if self.resolve(sizes.of(first)) != self.resolve(sizes.of(second)):
            self.assumed.append((first, second))
            self.equate(sizes.of(first), sizes.of(second))

    def note_positive(self, size: Size) -> None:
        """Record that a node fails unless `size` is at least 1.

        A computed number of unknown sign gives way to a symbol for the same number with a bound.
        """
        atoms = sizes.atoms(size)
        if len(atoms) != 1 or not isinstance(number := atoms[0], Symbol):
            return
        slope, rest = sizes.divide_with_rest(size, sizes.of(number))
        if number.is_element and number.lowest is None and slope == 1 and isinstance(rest, int):
            bounded = Symbol(
                number.name,
                lowest=1 - rest,
                source=number.source,
                position=number.position,
                is_element=True,
            )
            self._learn(number, sizes.of(bounded))

    def note_broadcast(self, size: Size, result: Size) -> None:
        """Record that `size` broadcasts to `result`: they are equal unless it can be 1."""
        if size in (1, result):
            return
        atom, wide = sizes.as_atom(size), sizes.as_atom(result)
        if isinstance(wide, Derived) and sizes.at_most(1, result):
            known = self._absorbed.get(wide, ())
            self._absorbed[wide] = known if size in known else (*known, size)
        if sizes.at_most(2, size):
            self.equate(size, result)
        elif isinstance(atom, Derived) and atom.operation == "min":
            # A table sliced to a length is 1 long only if that length is.
            limits = [each for each in atom.arguments if each != result]
            if len(limits) == 1 and sizes.at_most(2, limits[0]):
                self._not_negative.append(limits[0] - result)
                self._learn(atom, result)

    def _learn_broadcasts(self, wide: Size, narrow: Size) -> bool:
        """If a product of broadcasts equals the product of their parts, none of them grew."""
        chosen: dict[Atom, Size] = {}
        for atom in sizes.atoms(wide) if len(sizes.terms(wide)) == 1 else ():
            if isinstance(atom, Derived) and atom.operation == "broadcast":
                for part in atom.arguments:
                    if sizes.divide_exactly(narrow, part) is not None:
                        chosen.setdefault(atom, part)
        if sizes.substitute(wide, lambda atom: chosen.get(atom, sizes.of(atom))) != narrow:
            return False
        for atom, part in chosen.items():
            self._learn(atom, part)
        return True

    def _solve(self, zero: Size) -> None:
        for atom in reversed(sizes.atoms(zero)):
            slope, rest = sizes.divide_with_rest(zero, sizes.of(atom))
            if slope in (1, -1) and _may_replace(atom, -slope * rest):
                self._learn(atom, -slope * rest)
                return

    def _learn(self, atom: Atom, size: Size) -> None:
        self._learned[atom] = size
        self._resolved.clear()
        self.answers.clear()
        if isinstance(atom, Derived) and atom.operation == "broadcast":
            # A broadcast shrinks no part, so a part that is no smaller than it is equal to it.
            for part in map(self.resolve, (*atom.arguments, *self._absorbed.get(atom, ()))):
                if sizes.at_most(size, part):
                    self.equate(part, size)


def _may_replace(atom: Atom, size: Size) -> bool:
    """The replacement must keep the sign known, and be computable no later than the atom."""

    def is_ready(other: Atom) -> bool:
        source = other.source if isinstance(other, Symbol) else None
        return other.serial < atom.serial or (source is not None and source.producer() is None)

    return sizes.at_most(0, size) and all(map(is_ready, sizes.atoms(size)))
