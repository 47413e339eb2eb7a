"""What is added to attention scores, as steps, and what is proven about it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.precisions import PRECISIONS, SHORT_TYPES
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

# An added value this low is meant to hide a key. Whether it does depends on the scores.
HIDING = -10000.0
# This one does, in a row that has a visible key. It is -1e9 as bfloat16 rounds it.
STEEP = -9.98e8
# Softmax gives no weight, even in float32, to a score this far below another.
_VANISHING = 128
_MEASURED = "onnx_sdpa_fuse.hiding"
_COUNTS_PADDING = "onnx_sdpa_fuse.counts_padding"
# Adding a value this low wipes out the score, as replacing it would.
ABSORBING = -1e19


class Hiding(NamedTuple):
    """Which values of a block's bias hide their keys."""

    level: float = STEEP  # Those at or below it.
    # The highest fill that is not proven to. If it is below the level, that is an assumption.
    unproven: float | None = None

    @property
    def is_assumed(self) -> bool:
        return self.unproven is not None and self.unproven <= self.level


def outweighing(largest_score: float) -> float:
    """Return the level of the fills that no two scores of this magnitude can make up for."""
    return min(HIDING, -2.1 * largest_score - _VANISHING)  # The tenth is for rounding.


def note_measured_level(node: ir.Node, level: float) -> None:
    """Keep with a Softmax, or with fused attention, what the runs of a calibration have shown."""
    node.meta[_MEASURED] = level


def hiding_level(node: ir.Node, types: Iterable[ir.DataType]) -> float:
    """Return the level that is known for the attention at `node`, whose terms have `types`."""
    lowest = (PRECISIONS[each].mask_floor for each in SHORT_TYPES.intersection(types))
    level: float = max(STEEP, node.meta.get(_MEASURED, STEEP), *lowest)
    return level


def note_lookup_by_distance(lookup: ir.Value, *, counts_padding: bool) -> None:
    """Keep with a Gather that it is a position bias, by the distance from query to key."""
    node = lookup.producer()
    assert node is not None
    node.meta[_COUNTS_PADDING] = counts_padding


def counts_padding(lookup: ir.Value) -> bool | None:
    """Whether padding adds to the distances of such a lookup; None for any other value."""
    node = lookup.producer()
    found: bool | None = None if node is None else node.meta.get(_COUNTS_PADDING)
    return found


@dataclass(frozen=True)
class Tensor:
    view: View
    dtype: ir.DataType


@dataclass(frozen=True)
class Add:
    term: Tensor
    sign: int = 1
    # A position bias that is learned, or computed from the tokens. It hides no key.
    is_position_bias: bool = False


@dataclass(frozen=True)
class Select:
    """Set the bias to `fill` wherever `condition` is not `keeps_on`."""

    condition: Tensor
    keeps_on: bool
    fill: float


@dataclass(frozen=True)
class Scale:
    factor: float | Tensor
    divides: bool = False


@dataclass(frozen=True)
class Floor:
    lowest: float


@dataclass(frozen=True)
class HideFuture:
    """Set the bias to -inf for key j of query i wherever j > i + offset."""

    offset: Size


@dataclass(frozen=True)
class HideLowest:
    """Turn the type's lowest value into -inf, as onnxruntime's Attention does to a whole row."""

    lowest: float


# The bias starts as zeros and goes through these in order. Views are [batch, heads, queries, keys].
BiasStep: TypeAlias = Add | Select | Scale | Floor | HideFuture | HideLowest


@dataclass(frozen=True)
class Band:
    """Query i sees key j if j <= i + offset, and of those the last `window`.

    A field that is None sets no limit, so `Band()` hides nothing. A mask whose `band` is None is
    another case: it is not proven to be any band.
    """

    offset: Size | None = None
    window: int | None = None


@dataclass(frozen=True)
class TwoSidedWindow:
    """Of as many keys as queries, query i sees those from i - before to i + after."""

    before: int
    after: int


@dataclass(frozen=True)
class TokenMask:
    """A padding mask: `tensor` holds `visible` at real tokens, and 1 - `visible` at padding."""

    tensor: Tensor
    visible: int


@dataclass(frozen=True)
class Mask:
    """What is proven about a bias."""

    # All that the bias does while every token mask is visible throughout.
    band: Band | None = None
    reach: TwoSidedWindow | None = None
    token_masks: tuple[TokenMask, ...] = ()
    # Set if it also hides exactly the padding of this [batch, 1, 1, keys] token mask, provided
    # that each pair of sizes is equal. Exporters often give the mask dimensions of its own.
    padding: TokenMask | None = None
    padding_sizes: tuple[tuple[Size, Size], ...] = ()
    # Set in place of `padding` if a padded query sees something else, such as no key at all.
    pair_padding: TokenMask | None = None
    # Every value that the bias can take, where those are known.
    levels: frozenset[float] | None = None
    # Not proven, but likely enough to be worth testing at run time.
    resembles: Literal["padding", "causal"] | None = None

    @property
    def hidden_keys(self) -> TokenMask | None:
        """The token mask whose padding is hidden from real queries."""
        return self.padding or self.pair_padding

    @property
    def may_be_infinite(self) -> bool:
        return self.levels is None or -math.inf in self.levels


NO_MASK = Mask(Band(), levels=frozenset({0.0}))
