"""The description of one attention block: all that matching and emitting share.

A block computes `softmax(cap(scale * query @ key.T) + bias) @ value`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from .sizes import Size
from .views import View

# An added value this low may be taken to hide a key, in a row that has a visible one.
HIDING = -10000.0
# Adding a value this low wipes out the score, as replacing it would.
ABSORBING = -1e19
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Tensor:
    view: View
    dtype: ir.DataType


@dataclass(frozen=True)
class Add:
    term: Tensor
    sign: int = 1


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
    """Query i sees key j if j <= i + offset, and of those the last `window`. None: no limit."""

    offset: Size | None = None
    window: int | None = None


@dataclass(frozen=True)
class Switch:
    """A padding mask: `tensor` holds `visible` at real tokens, and 1 - `visible` at padding."""

    tensor: Tensor
    visible: int


@dataclass(frozen=True)
class Mask:
    """What is proven about a bias."""

    # All that the bias does while every switch is visible throughout.
    band: Band | None = None
    switches: tuple[Switch, ...] = ()
    # Set if the bias hides exactly the padding of this [batch, 1, 1, keys] switch.
    padding: Switch | None = None
    # Every value that the bias can take, where those are known.
    levels: frozenset[float] | None = None
    # Not proven, but likely enough to be worth testing at run time.
    resembles: Literal["padding", "causal"] | None = None

    @property
    def may_be_infinite(self) -> bool:
        return self.levels is None or -math.inf in self.levels


@dataclass(frozen=True)
class Cache:
    """A growing cache: the block's key and value are appended to these [b, h, past, size]."""

    past: tuple[View, View]
    present: tuple[ir.Value, ir.Value]


@dataclass(frozen=True)
class Projection:
    """Query, key and value as `source @ weights + biases`, with one or three of each."""

    source: View
    weights: tuple[View, ...]
    biases: tuple[View | None, ...]


@dataclass(frozen=True)
class Result:
    """An original value that equals `tensor`. A base of None is the block's output."""

    value: ir.Value
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    anchor: ir.Node  # The Softmax, or the node that is attention already.
    dtype: ir.DataType
    # Each [batch, heads, length, size]. Adjacent query heads share a key and value head.
    query: Tensor
    key: Tensor
    value: Tensor
    results: tuple[Result, ...]
    scale: float
    has_default_scale: bool
    # Run-time or per-head factors of the scores, which go onto the query.
    query_scales: tuple[Scale, ...] = ()
    cap: float | None = None
    bias: tuple[BiasStep, ...] = ()
    mask: Mask = Mask(Band(), levels=frozenset({0.0}))
    sink: Tensor | None = None  # [batch, heads, queries, 1]
    zeroes_empty_rows: bool = False  # Rows whose bias is all -inf give zeros, not NaN.
    has_wide_scores: bool = False  # A 16-bit block whose product was taken in float32.
    cache: Cache | None = None
    has_fixed_cache: bool = False
    # Values of a fixed cache that can be had with fewer copies.
    rewritten: tuple[Result, ...] = ()
    projection: Projection | None = None
    # Original values that the fused node makes needless, unless something else reads them.
    bypassed: tuple[ir.Value, ...] = ()

    @property
    def batch(self) -> Size:
        return self.query.view.shape[0]

    @property
    def heads(self) -> int:
        return _static(self.query.view.shape[1])

    @property
    def kv_heads(self) -> int:
        return _static(self.key.view.shape[1])

    @property
    def is_grouped(self) -> bool:
        return self.heads != self.kv_heads

    @property
    def queries(self) -> Size:
        return self.query.view.shape[2]

    @property
    def past(self) -> Size:
        return self.cache.past[0].shape[2] if self.cache else 0

    @property
    def keys(self) -> Size:
        return self.past + self.key.view.shape[2]

    @property
    def head_size(self) -> Size:
        return self.query.view.shape[3]

    @property
    def value_size(self) -> Size:
        return self.value.view.shape[3]

    @property
    def is_half(self) -> bool:
        return self.dtype in HALF_TYPES


def _static(size: Size) -> int:
    assert isinstance(size, int), "a head count that varies belongs in the batch"
    return size


class Refusal(Exception):
    """Why a Softmax stays: the node that stopped it, and a sentence for the user."""

    def __init__(self, node: ir.Node, reason: str, *, is_attention: bool = True) -> None:
        super().__init__(reason)
        self.node = node
        self.reason = reason
        self.is_attention = is_attention
