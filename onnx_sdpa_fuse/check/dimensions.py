"""Sizes for a model's dynamic input dimensions that agree with each other."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Atom, Symbol

Role: TypeAlias = Literal["batch", "length", "past", "total", "other", "extent"]
# Sides of images and lengths of audio that models commonly insist on.
_EXTENTS = (32, 64, 224, 16, 128, 256, 384, 512, 518, 1024, 3000, 16000)
_SHORTER_LENGTHS = (64, 16, 5, 1)


@dataclass(frozen=True)
class WantedSizes:
    """The sizes to try for, as far as the model leaves them open."""

    batch: int
    length: int
    past: int = 0
    # The side of an image, or the length of audio, to pass over if another will do.
    avoided_extent: int | None = None


@dataclass(frozen=True)
class Sizing:
    shapes: dict[ir.Value, tuple[int, ...]]
    named: dict[str, int]
    length: int
    past: int
    extent: int | None


class Dimensions:
    def __init__(
        self, inputs: list[ir.Value], analyses: Analyses, pinned: Mapping[str, int]
    ) -> None:
        facts = self._facts = analyses.main_facts
        self._inputs, self._pinned = inputs, dict(pinned)
        self._interface = analyses.interface
        for value in inputs:
            if not facts.has_shape(value):
                raise FuseError(f"the input '{value.name}' declares no shape; pass --inputs")
        self._roles: dict[Symbol, Role] = {}
        self._assign_roles()
        self.names = sorted({symbol.name for symbol in self._roles} - {"?"})
        for name in self._pinned.keys() - self.names:
            known = ", ".join(f"'{each}'" for each in self.names) or "none"
            raise FuseError(f"the model has no dynamic dimension '{name}'; it has {known}")

    def _symbols(self, value: ir.Value) -> list[tuple[int, Symbol]]:
        found = enumerate(map(sizes.as_atom, self._facts.raw(value).shape or ()))
        return [(axis, atom) for axis, atom in found if isinstance(atom, Symbol)]

    def _assign_roles(self) -> None:
        # The tokens that a decoder is fed come first: theirs is the length that a cache grows by.
        ordered = [value for value in self._interface.inputs if value in self._inputs]
        self._tokens = ordered[0] if ordered else None
        self._pasts = {
            symbol
            for past in self._interface.pasts
            for axis, symbol in self._symbols(past.value)
            if axis == past.axis
        }
        for value in ordered:
            for axis, symbol in self._symbols(value):
                self._roles.setdefault(symbol, self._role(value, axis, symbol))

    def _role(self, value: ir.Value, axis: int, symbol: Symbol) -> Role:

        if symbol in self._pasts:
            return "past"
        if "batch" in symbol.name.lower() or (axis == 0 and "seq" not in symbol.name):
            return "batch"
        is_last = axis == self._facts.rank(value) - 1
        if self._pasts and value is self._interface.token_mask and is_last:
            return "total"
        if value in self._interface.signals:
            return "extent"
        return (
            "length" if value is self._tokens and "length" not in self._roles.values() else "other"
        )

    def sizings(self, request: WantedSizes) -> Iterator[Sizing]:
        """Sizes as close to `request` as can be, then ever more modest ones."""
        lengths = [request.length, *(each for each in _SHORTER_LENGTHS if each < request.length)]
        extents = sorted(_EXTENTS, key=lambda each: each == request.avoided_extent)
        choices = itertools.product(dict.fromkeys((request.batch, 1)), lengths, extents, (2, 0))
        seen: set[object] = set()
        for batch, length, extent, gap in choices:
            wanted: dict[Role, int] = {"batch": batch, "length": length, "other": length + gap}
            sizing = self._sizing(wanted | {"past": request.past, "extent": extent}, self._pinned)
            if (key := tuple(sizing.shapes.values())) not in seen:
                seen.add(key)
                yield sizing

    def shortened(self, sizing: Sizing, by: int) -> Sizing | None:
        """`sizing` with its past, or else its length, `by` shorter; None if that cannot be."""
        chosen = {role: self._size_in(sizing, symbol) for symbol, role in self._roles.items()}
        role: Role = "past" if sizing.past > by else "length"
        if chosen.get(role, 0) <= by:
            return None
        same = [each for each in ("other", role) if chosen.get(each) == chosen[role]]
        changed = {symbol.name for symbol, each in self._roles.items() if each in (*same, "total")}
        pinned = {name: size for name, size in self._pinned.items() if name not in changed}
        return self._sizing(chosen | dict.fromkeys(same, chosen[role] - by), pinned)

    def prompt(self, sizing: Sizing, length: int) -> Sizing:
        """`sizing` for `length` new tokens and no past."""
        chosen = {role: self._size_in(sizing, symbol) for symbol, role in self._roles.items()}
        changed = {s.name for s, role in self._roles.items() if role in ("length", "past", "total")}
        pinned = {name: size for name, size in self._pinned.items() if name not in changed}
        return self._sizing(chosen | {"length": length, "past": 0}, pinned)

    def _size_in(self, sizing: Sizing, symbol: Symbol) -> int:
        return (
            sizing.shapes[symbol.source][symbol.position] if symbol.source in sizing.shapes else 1
        )

    def _sizing(self, wanted: dict[Role, int], pinned: dict[str, int]) -> Sizing:
        chosen = {s: pinned.get(s.name, wanted.get(role, 0)) for s, role in self._roles.items()}
        by_role = {self._roles[symbol]: size for symbol, size in reversed(chosen.items())}
        fixed = self._facts.shape(self._tokens)[1:2] if self._tokens else ()
        length = by_role.get("length", fixed[0] if fixed and isinstance(fixed[0], int) else 1)
        past = by_role.get("past", 0)
        chosen |= {
            s: pinned.get(s.name, past + length) for s, r in self._roles.items() if r == "total"
        }

        def evaluate(atom: Atom) -> int:
            return chosen.get(atom, 1) if isinstance(atom, Symbol) else 1

        # The facts' shapes carry what the graph demands, such as a channel count.
        shapes = {
            value: tuple(
                _number(sizes.substitute(size, evaluate)) for size in self._facts.shape(value)
            )
            for value in self._inputs
        }
        named = {s.name: shapes[v][axis] for v in self._inputs for axis, s in self._symbols(v)}
        named.pop("?", None)
        return Sizing(shapes, named, length, past, by_role.get("extent"))


def _number(size: sizes.Size) -> int:
    return size if isinstance(size, int) else 1
