"""Sizes for a model's dynamic input dimensions that agree with each other."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.check.samples.chunks import unrolled_lengths
from onnx_sdpa_fuse.errors import FuseError, UnmeasurableError
from onnx_sdpa_fuse.facts.convolutions import TIME, usual_state_length
from onnx_sdpa_fuse.files.settings import RealSizes
from onnx_sdpa_fuse.interface.hints import with_hints
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Atom, Symbol

Role: TypeAlias = Literal["batch", "length", "past", "total", "other", "extent"]
_SHORTER_LENGTHS = (256, 64, 16, 5, 1)
_SHORTER_PASTS = (1000, 440, 120, 40)
_LATE_POSITION = 3000
_ENCODER_LENGTH = 77


class _Extents(NamedTuple):
    """The sides of an image, or the lengths of audio, to try in turn."""

    quick: tuple[int, ...]
    real: tuple[int, ...]


_SIDES = (224, 256, 384, 512, 518, 1024, 128, 64, 32, 16)
_PIXELS = _Extents((32, 64, *_SIDES), _SIDES)
_LATENTS = _Extents((16, 32, 64, *_SIDES), (32, 64, *_SIDES))
_SAMPLES = _Extents((16000, 12000, 1024), (48000, 16000, 1024))
_FRAMES = _Extents((64, 128, 3000, *_SIDES), (512, 3000, *_SIDES))


@dataclass(frozen=True)
class WantedSizes:
    """The sizes to try for, as far as the model leaves them open."""

    batch: int
    length: int
    past: int = 0
    # The side of an image, or the length of audio, to pass over if another will do.
    avoided_extent: int | None = None
    is_real: bool = False  # Whether images get their real size, and positions start late.


@dataclass(frozen=True)
class Sizing:
    shapes: dict[ir.Value, tuple[int, ...]]
    named: dict[str, list[int]]  # Dimensions of one name may differ.
    length: int
    past: int
    extent: int | None
    first_position: int = 0


class Dimensions:
    def __init__(
        self, inputs: list[ir.Value], analyses: Analyses, pinned: Mapping[str, int], real: RealSizes
    ) -> None:
        self._real = real
        facts = self._facts = analyses.main_facts
        self._inputs, self._pinned = inputs, dict(pinned)
        self._interface = with_hints(analyses.interface, facts)
        for value in inputs:
            if not facts.has_shape(value):
                raise UnmeasurableError(
                    f"the input '{value.name}' declares no shape; pass --inputs"
                )
        self._state_lengths = {
            symbol: int(symbol.name) if symbol.name.isdecimal() else length
            for value in inputs
            if (length := usual_state_length(value, facts))
            for axis, symbol in self._symbols(value)
            if axis == TIME
        }
        self._unrolled = unrolled_lengths(analyses.nodes, facts)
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
            if axis == past.axis and symbol not in self._state_lengths
        }
        by_name: dict[object, Role] = {}
        for value in ordered:
            for axis, symbol in self._symbols(value):
                role = self._role(value, axis, symbol)
                # Namesakes get one size, but for the lengths that a past sets apart.
                if symbol.name != "?" and role not in ("past", "total"):
                    role = by_name.setdefault(symbol.name, role)
                self._roles[symbol] = role

    def _role(self, value: ir.Value, axis: int, symbol: Symbol) -> Role:

        if symbol in self._pasts:
            return "past"
        if value in self._interface.positions and axis == self._facts.rank(value) - 1:
            return "length"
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
        """Yield sizes as close to `request` as can be, and then ever more modest ones."""
        longest = self._real.length or math.inf
        # CUDA writes past the end of a cache without complaint, but to no defined effect.
        first = min(request.length, self._interface.slots or request.length)
        if self._unrolled:
            first = self._unrolled[min(first, len(self._unrolled)) - 1]
        lengths = [first, *(each for each in _SHORTER_LENGTHS if each < first)]
        pasts = [request.past, *(each for each in _SHORTER_PASTS if each < request.past)]
        pairs = [pair for pair in itertools.product(lengths, pasts) if sum(pair) <= longest]
        pairs = pairs if request.is_real and pairs else list(itertools.product(lengths, pasts[:1]))
        batches, gaps = dict.fromkeys((request.batch, 1)), (2, 0)
        seen: set[object] = set()
        for batch, (length, past), extent, gap in itertools.product(
            batches, pairs, self._extents(request), gaps
        ):
            wanted: dict[Role, int] = {"batch": batch, "length": length, "other": length + gap}
            if request.is_real and self.is_decoder_of_an_encoder:
                wanted["other"] = self._real.encoder_length or _ENCODER_LENGTH
            sizing = self._sizing(wanted | {"past": past, "extent": extent}, self._pinned)
            if (key := tuple(sizing.shapes.values())) not in seen:
                seen.add(key)
                if request.is_real and (late := self._late_position(sizing)):
                    yield dataclasses.replace(sizing, first_position=late)
                yield sizing

    @property
    def is_decoder_of_an_encoder(self) -> bool:
        names = (str(value.name) for value in self._inputs)
        return bool(self._interface.encoder_keys) or "encoder_hidden_states" in names

    def _late_position(self, sizing: Sizing) -> int:
        """Return where the positions of a model without a past can start at the latest."""
        if self._pasts or not self._interface.positions:
            return 0
        positions = [each for each in self._interface.positions if each in sizing.shapes]
        length = max((sizing.shapes[each][-1] for each in positions), default=sizing.length)
        rows = [*map(self._interface.table_rows.get, positions), self._interface.slots]
        return max(0, min([_LATE_POSITION, *(each - length for each in rows if each)]))

    def _extents(self, request: WantedSizes) -> list[int]:
        signals = [each for each in self._inputs if each in self._interface.signals]
        shape = self._facts.shape(signals[0]) if signals else ()
        channels = shape[1] if len(shape) > 2 else 1
        if len(shape) > 3:
            is_pixels = len(shape) == 4 and not {1, 3}.isdisjoint((channels, shape[-1]))
            extents, own = (_PIXELS if is_pixels else _LATENTS), self._real.side
        elif channels == 1:
            extents, own = _SAMPLES, None
        else:
            extents, own = _FRAMES, self._real.frames
        given = [own] if own else []
        if request.is_real:
            return [*given, *extents.real]
        first, second, *others = extents.quick
        found = dict.fromkeys([first, second, *given, *others])
        return sorted(found, key=lambda each: each == request.avoided_extent)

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
        # The exporter of transformers writes some fixed sizes as names.
        chosen |= {s: int(s.name) for s in chosen if s.name.isdecimal() and s.name not in pinned}
        by_role = {self._roles[symbol]: size for symbol, size in reversed(chosen.items())}
        chosen |= {s: size for s, size in self._state_lengths.items() if s.name not in pinned}
        own = self._facts.shape(self._tokens)[1:2] if self._tokens else ()
        length = by_role.get("length", _number(own[0]) if own else 1)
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
        named: dict[str, list[int]] = {}
        for value in self._inputs:
            for axis, symbol in self._symbols(value):
                named.setdefault(symbol.name, []).append(shapes[value][axis])
        named.pop("?", None)
        return Sizing(shapes, named, length, past, by_role.get("extent"))


def _number(size: sizes.Size) -> int:
    return size if isinstance(size, int) else 1
