"""The outcome of dispatch: which operator serves a block, in what form, and under which guard."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from .block import Block, Switch
from .options import Device
from .sizes import Size

if TYPE_CHECKING:
    from .targets.base import Target


@dataclass(frozen=True)
class Unpadded:
    """The switch is visible throughout."""

    switch: Switch


@dataclass(frozen=True)
class RightPadded:
    """Each row of the switch is at least one visible key and then only padding."""

    switch: Switch


@dataclass(frozen=True)
class BiasMatches:
    """The bias, looked at whole, hides just the future if `causal`, and a tail if `lengths`."""

    causal: bool
    lengths: bool


@dataclass(frozen=True)
class AtMost:
    small: Size
    large: Size
    meaning: str


Test: TypeAlias = Unpadded | RightPadded | BiasMatches | AtMost


@dataclass(frozen=True)
class Form:
    """How the mask reaches the operator, and the tests that make this exact. No test: always."""

    tests: tuple[Test, ...] = ()
    bias: bool = False
    offset: Size | None = None  # Causal: query i sees the keys up to i + offset.
    window: int | None = None
    lengths: bool = False  # With an offset, the triangle ends at each row's length.
    one_query: bool = False
    square: bool = False  # As many keys as queries.

    @property
    def causal(self) -> bool:
        return self.offset is not None


@dataclass(frozen=True)
class Setting:
    """What holds for a block besides its own graph."""

    device: Device
    is_steady: bool
    guards: bool
    shares_mask: bool  # Whether other blocks share the cost of this block's guards.
    needs_gain: bool  # On the CPU, an operator with a drawback is no better than no fusion.
    # For each opset that the model cannot take, why not.
    opset_objections: dict[int, str]


@dataclass(frozen=True)
class Spelling:
    """What is done to the operands on their way to the operator."""

    folds_cache: bool = False
    repeats_heads: bool = False
    stacks_groups: bool = False  # The query heads of one key head become more queries.
    pads_keys: bool = False
    pads_heads: bool = False
    pads_tokens: bool = False  # Before a packed projection, and so queries and keys alike.
    projects: bool = False  # The linear layers run in this route, as the others pack them.
    widens: bool = False  # A 16-bit block runs in float32.


@dataclass(frozen=True)
class Route:
    target: Target
    form: Form
    spelling: Spelling


@dataclass(frozen=True)
class Plan:
    """The first route whose tests pass runs. The last has none."""

    block: Block
    setting: Setting
    routes: tuple[Route, ...]
    # Why each operator that was not chosen for the first route was passed over.
    objections: dict[str, list[str]] = field(default_factory=dict)
