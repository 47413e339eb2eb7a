"""What is added to attention scores, as steps, and what is proven about it."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

# An added value this low may be taken to hide a key, in a row that has a visible one.
HIDING = -10000.0
# Adding a value this low wipes out the score, as replacing it would.
ABSORBING = -1e19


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
    # Every value that the bias can take, where those are known.
    levels: frozenset[float] | None = None
    # Not proven, but likely enough to be worth testing at run time.
    resembles: Literal["padding", "causal"] | None = None

    @property
    def may_be_infinite(self) -> bool:
        return self.levels is None or -math.inf in self.levels


NO_MASK = Mask(Band(), levels=frozenset({0.0}))
