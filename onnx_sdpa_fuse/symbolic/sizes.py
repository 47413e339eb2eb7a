"""Symbolic sizes: integer polynomials over unknowns, and proofs of their order.

A `Size` is a plain `int` whenever it is constant. Equal sizes compare equal; sizes that compare
unequal may still be equal at run time, so `!=` never proves anything.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar, cast

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError

_PROOF_DEPTH = 7
_MOST_TERMS = 64
_MOST_FACTORS = 12
_MOST_NESTING = 12
_LARGEST = 2**63
_serials = itertools.count()
_BY_AGE = operator.attrgetter("serial")

Operation: TypeAlias = Literal["min", "max", "broadcast", "quotient", "floor"]
_Function = TypeVar("_Function", bound=Callable[..., object])
_forgetters: list[Callable[[], None]] = []


def remembered(function: _Function) -> _Function:
    """Cache a function of sizes: every layer of a model asks the same questions."""
    cached = functools.lru_cache(maxsize=4096, typed=True)(function)
    _forgetters.append(cached.cache_clear)
    return cast(_Function, cached)


def forget_proofs() -> None:
    """Empty those caches, whose symbols would keep their model in memory."""
    for forget in _forgetters:
        forget()


class TooComplexError(UnprovenError):
    def __init__(self) -> None:
        super().__init__("its sizes are too involved to follow")


@dataclass(eq=False)
class Atom:
    """An unknown integer. Its bounds mention only older atoms, so that proofs end."""

    serial: int = field(default_factory=lambda: next(_serials), kw_only=True)

    @functools.cached_property
    def size(self) -> Polynomial:
        return Polynomial({(self,): 1})


@dataclass(eq=False)
class Symbol(Atom):
    """A free unknown. At run time it is axis (or element) `position` of `source`."""

    name: str
    lowest: int | None = 1
    highest: Size | None = None
    source: ir.Value | None = None
    position: int = 0
    is_element: bool = False


@dataclass(eq=False)
class Derived(Atom):
    """An operation that polynomials cannot express. "quotient" is a division known to be exact."""

    operation: Operation
    arguments: tuple[Size, Size]
    depth: int = 1

    @functools.cached_property
    def symbols(self) -> set[Symbol]:
        return symbols(self.arguments[0]) | symbols(self.arguments[1])


Monomial: TypeAlias = tuple[Atom, ...]


class Polynomial:
    """A sum of products of atoms, never a bare constant."""

    __slots__ = ("_atoms", "_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._atoms: Monomial | None = None

    @property
    def atoms(self) -> Monomial:
        if self._atoms is None:
            self._atoms = _ordered({atom for monomial in self.terms for atom in monomial})
        return self._atoms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    @remembered
    def __add__(self, other: Size) -> Size:
        return from_terms([*self.terms.items(), *terms(other).items()]) if other else self

    @remembered
    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Polynomial):
            pairs = itertools.product(self.terms.items(), other.terms.items())
            return from_terms([(_ordered(a + b), x * y) for (a, x), (b, y) in pairs])
        if other in (0, 1):
            return self if other else 0
        return Polynomial({monomial: count * other for monomial, count in self.terms.items()})

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        def spell(monomial: Monomial, count: int) -> str:
            names = [a.name if isinstance(a, Symbol) else "?" for a in monomial]
            return "*".join(names if count == 1 and names else [str(count), *names])

        return "+".join(spell(*term) for term in self.terms.items()).replace("+-", "-")


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]
_derived: weakref.WeakValueDictionary[object, Derived] = weakref.WeakValueDictionary()


def _ordered(monomial: Iterable[Atom]) -> Monomial:
    return tuple(sorted(monomial, key=_BY_AGE))


def terms(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Polynomial):
        return size.terms
    return {(): size} if size else {}


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, count in items:
        total[monomial] = total.get(monomial, 0) + count
    if 0 in total.values():
        total = {monomial: count for monomial, count in total.items() if count}
    if not any(total):
        return total.get((), 0)
    if len(total) > _MOST_TERMS or max(map(len, total)) > _MOST_FACTORS:
        raise TooComplexError
    return Polynomial(total)


def of(atom: Atom) -> Polynomial:
    return atom.size


def atoms(size: Size) -> Monomial:
    """Return the atoms that `size` mentions directly, oldest first."""
    return () if isinstance(size, int) else size.atoms


def symbols(size: Size) -> set[Symbol]:
    """Return the free unknowns that `size` depends on."""
    found: set[Symbol] = set()
    for atom in atoms(size):
        found.update(atom.symbols if isinstance(atom, Derived) else [cast(Symbol, atom)])
    return found


def as_atom(size: Size) -> Atom | None:
    found = atoms(size)
    return found[0] if len(found) == 1 and size == of(found[0]) else None


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def substitute(size: Size, replacement: Callable[[Atom], Size]) -> Size:
    result: Size = 0
    for monomial, count in terms(size).items():
        result = result + count * product(map(replacement, monomial))
    return result


def assuming(size: Size, equal: Mapping[Size, Size]) -> Size:
    """`size` with the atoms that are keys of `equal` replaced, also within other atoms."""

    def replacement(atom: Atom) -> Size:
        if isinstance(atom, Derived) and of(atom) not in equal:
            return derive(atom.operation, *(assuming(each, equal) for each in atom.arguments))
        return equal.get(of(atom), of(atom))

    return substitute(size, replacement)


@remembered
def divide_with_rest(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Long division: `dividend == quotient * divisor + rest`, whatever the rest's range."""

    def rank(monomial: Monomial) -> tuple[int, list[int]]:
        return len(monomial), [atom.serial for atom in reversed(monomial)]

    quotient: Size = 0
    rest: Size = 0
    if divisor == 0:
        return quotient, dividend
    lead = max(terms(divisor), key=rank)
    if len(terms(divisor)) == 1:
        return _divide_by_term(dividend, lead, terms(divisor)[lead])
    while dividend != 0:
        monomial = max(terms(dividend), key=rank)
        count, lead_count = terms(dividend)[monomial], terms(divisor)[lead]
        left = _without(monomial, lead)
        if left is None or count % lead_count:
            term = from_terms([(monomial, count)])
            rest, dividend = rest + term, dividend - term
        else:
            term = from_terms([(left, count // lead_count)])
            quotient, dividend = quotient + term, dividend - term * divisor
    return quotient, rest


def _divide_by_term(dividend: Size, divisor: Monomial, divisor_count: int) -> tuple[Size, Size]:
    quotient, rest = [], []
    for monomial, count in terms(dividend).items():
        left = _without(monomial, divisor)
        if left is None or count % divisor_count:
            rest.append((monomial, count))
        else:
            quotient.append((left, count // divisor_count))
    return from_terms(quotient), from_terms(rest)


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in part:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    if divisor == 1:
        return dividend
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and not dividend % divisor else None
    quotient, rest = divide_with_rest(dividend, divisor)
    return quotient if rest == 0 and divisor != 0 else None


def common_factor(size: Size) -> Size:
    """The largest single term that divides every term of `size`."""
    factor: Size = math.gcd(*terms(size).values())
    for atom in atoms(size):
        if at_most(1, of(atom)) and all(atom in monomial for monomial in terms(size)):
            factor = factor * of(atom)
    return factor


@remembered
def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` can be proven."""
    return _not_negative(large - small, _PROOF_DEPTH)


@remembered
def _not_negative(size: Size, depth: int) -> bool:
    """Replace the newest atom by its worst bound until a constant is left."""
    if isinstance(size, int):
        return size >= 0
    if depth == 0:
        return False
    atom = atoms(size)[-1]
    slope, rest = divide_with_rest(size, of(atom))
    rising = _not_negative(slope, depth - 1)
    if not rising and not _not_negative(-slope, depth - 1):
        return False
    if isinstance(atom, Derived) and atom.operation == "floor":
        # 8 * floor(a / 8) lies between a - 7 and a.
        dividend, divisor = atom.arguments
        if isinstance(divisor, int) and divisor > 0 and (times := divide_exactly(slope, divisor)):
            worst = dividend - (divisor - 1 if rising else 0)
            if _not_negative(times * worst + rest, depth - 1):
                return True
    bounds, needs_all = _bounds(atom, rising, depth - 1)
    proofs = (_not_negative(slope * bound + rest, depth - 1) for bound in bounds)
    return all(proofs) if needs_all else any(proofs)


def _bounds(atom: Atom, lower: bool, depth: int) -> tuple[Shape, bool]:
    """Lower or upper bounds of `atom`, and whether only the worst of them is sure to hold."""
    if isinstance(atom, Symbol):
        bound = atom.lowest if lower else atom.highest
        return (() if bound is None else (bound,)), False
    assert isinstance(atom, Derived)
    first, second = atom.arguments
    if atom.operation == "broadcast" and lower:  # A size of 1 gives way to one of 0.
        pairs = (first, second), (second, first)
        return tuple(one for one, other in pairs if not _may_vanish(other, depth)), False
    if atom.operation in ("min", "max", "broadcast"):
        return atom.arguments, lower == (atom.operation == "min")
    if not lower:
        return ((first,) if _not_negative(first, depth) else ()), False
    if _not_negative(first - (1 if atom.operation == "quotient" else second), depth):
        return (1,), False
    return ((0,) if _not_negative(first, depth) else ()), False


def _may_vanish(size: Size, depth: int) -> bool:
    """Whether a short input may make it 0.

    `total - past` is 0 only for inputs that do not fit, and so is the `frames // 2` of a pool.
    """
    atom = as_atom(size)
    dividend = atom.arguments[0] if isinstance(atom, Derived) and atom.operation == "floor" else 0
    if isinstance(as_atom(dividend), Symbol):
        return False
    return len(symbols(size)) < 2 and not _not_negative(size - 1, depth)


@remembered
def derive(operation: Operation, first: Size, second: Size) -> Size:
    """Apply `operation`, making a new atom only where no proof settles the result."""
    settled = _settle(operation, first, second)
    if settled is not None:
        return settled
    is_ordered = operation in ("quotient", "floor")
    key = operation, (first, second) if is_ordered else frozenset((first, second))
    return of(
        _derived.setdefault(key, Derived(operation, (first, second), _depth(first, second) + 1))
    )


def _depth(*sizes: Size) -> int:
    found = (atom for size in sizes for atom in atoms(size) if isinstance(atom, Derived))
    return max((atom.depth for atom in found), default=0)


@remembered
def is_unwieldy(size: Size) -> bool:
    """Whether to put a new symbol in its place, so that sizes built on it stay in bounds."""
    if isinstance(size, int):
        return not -_LARGEST <= size < _LARGEST
    is_huge = any(abs(count) >= _LARGEST for count in size.terms.values())
    return is_huge or len(size.terms) > _MOST_TERMS // 4 or _depth(size) > _MOST_NESTING


def _settle(operation: Operation, first: Size, second: Size) -> Size | None:
    if operation in ("quotient", "floor"):
        if isinstance(first, int) and isinstance(second, int) and second:
            return first // second
        whole, rest = divide_with_rest(first, second)
        is_rest = operation == "floor" and at_most(0, rest) and at_most(rest, second - 1)
        return whole if is_rest else divide_exactly(first, second)
    if first == second:
        return first
    if operation == "broadcast":
        for one, other in ((first, second), (second, first)):
            if other == 1 or (isinstance(one, int) and one != 1) or at_most(2, one):
                return one
        if not (at_most(1, first) and at_most(1, second)):  # 0 against 1 gives 0.
            return None
    for small, large in ((first, second), (second, first)):
        if at_most(small, large):
            return small if operation == "min" else large
    return None


@remembered
def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = derive("broadcast", result[axis], shape[axis])
    return tuple(result)


def is_multiple(size: Size, unit: int) -> bool:
    return divide_exactly(size, unit) is not None
