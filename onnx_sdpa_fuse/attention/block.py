"""The description of one attention block: all that matching and emitting share.

A block computes `softmax(cap(scale * query @ key.T) + bias) @ value`.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import (
    NO_MASK,
    Add,
    Band,
    BiasStep,
    Hiding,
    Mask,
    Scale,
    Select,
    Tensor,
)
from onnx_sdpa_fuse.facts.linear import Linear
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.precisions import PRECISIONS, Precision
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import View

OperandName: TypeAlias = Literal["query", "key", "value"]
OPERANDS: tuple[OperandName, ...] = ("query", "key", "value")


@dataclass(frozen=True)
class Cache:
    """A growing cache: the block's key and value are appended to these [b, h, past, size]."""

    past: tuple[View, View]
    present: tuple[ir.Value, ir.Value]


@dataclass(frozen=True)
class Result:
    """An original value that equals `tensor`. A base of None is the block's output."""

    value: ir.Value
    tensor: Tensor


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each head."""

    gain: ir.Value  # [head size]
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """The RotaryEmbedding nodes on a block's query and key, which differ only in their input."""

    node: ir.Node
    positions: ir.Value  # [batch, length]
    query: View  # Before the rotation, and before `norms`.
    key: View
    tables: tuple[View, ...]  # Cosine and sine: [positions, pairs]
    norms: tuple[HeadNorm, ...] = ()  # Of query and key. Whoever rotates must apply them first.


@dataclass(frozen=True)
class Twins:
    """A second set of keys, each of which takes the place of its original where a mask is shut.

    Such a mask also zeroes the score or the weight. A bias alone does that only if it hides.
    """

    masks: tuple[Select, ...]
    copies_keys: bool = False  # Else they are zeros, and so are their scores.
    copies_values: bool = True


@dataclass(frozen=True, eq=False)
class Block:
    node: ir.Node  # The Softmax, or the node that is attention already.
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
    # A power of two that their product stays under. It moves to the scale, lest 16 bits overflow.
    query_scale_bound: float = 1.0
    cap: float | None = None
    bias: tuple[BiasStep, ...] = ()
    mask: Mask = NO_MASK
    bare_mask: Mask = NO_MASK  # What the bias would mean without position biases.
    hiding: Hiding = field(default_factory=Hiding)
    twins: Twins | None = None
    sink: Tensor | None = None  # [batch, heads, queries, 1]
    zeroes_empty_rows: bool = False  # Rows whose bias is all -inf give zeros, not NaN.
    # A mask on the weights that comes to multiplying each row by the mask's largest entry there.
    second_mask: Select | None = None
    has_wide_scores: bool = False  # A 16-bit block whose product was taken in float32.
    cache: Cache | None = None
    has_fixed_cache: bool = False
    rotary: Rotary | None = None
    # The layers that make query, key and value from one tensor, before any rotation.
    projections: tuple[Linear, ...] = ()
    joined_qkv: View | None = None  # [batch, length, the channels of all three], if they lie so.
    path: tuple[ir.Node, ...] = ()  # From the first product to the second, if written out.
    # Original values that the fused node makes needless, unless something else reads them.
    bypassed: tuple[ir.Value, ...] = ()

    def operand(self, role: OperandName) -> Tensor:
        return (self.query, self.key, self.value)[OPERANDS.index(role)]

    def with_view(self, role: OperandName, view: View) -> Block:
        query, key, value = (
            Tensor(view, self.operand(each).dtype) if each == role else self.operand(each)
            for each in OPERANDS
        )
        return dataclasses.replace(self, query=query, key=key, value=value)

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
    def extra_keys(self) -> Size:
        """Those that a route with the bias appends."""
        return (self.keys if self.twins else 0) + (1 if self.sink else 0)

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return self.batch, self.heads, self.queries, self.keys

    @property
    def head_size(self) -> Size:
        return self.query.view.shape[3]

    @property
    def value_size(self) -> Size:
        return self.value.view.shape[3]

    @property
    def position_bias(self) -> tuple[BiasStep, ...]:
        """The steps that are position biases, if they can be added after all the other steps."""
        commutes = not self.twins and all(isinstance(step, Add | Select) for step in self.bias)
        return tuple(
            step
            for step in self.bias
            if commutes and isinstance(step, Add) and step.is_position_bias
        )

    @property
    def mask_bias(self) -> tuple[BiasStep, ...]:
        return tuple(step for step in self.bias if step not in self.position_bias)

    @property
    def ignores_order(self) -> bool:
        """Whether this is self-attention in which nothing but the padding tells tokens apart."""
        return self.mask.band == Band() and self._treats_tokens_alike

    @property
    def ignores_shifts(self) -> bool:
        """Whether this is causal self-attention in which a row's real tokens may move together."""
        band = self.mask.band
        is_causal = band is not None and band.offset == 0 and not self.second_mask
        return is_causal and self._treats_tokens_alike

    @property
    def _treats_tokens_alike(self) -> bool:
        has_extras = (
            self.cache or self.sink or any(isinstance(e.factor, Tensor) for e in self.query_scales)
        )
        return self.mask.padding is not None and self.queries == self.keys and not has_extras

    @property
    def has_padded_tokens(self) -> bool:
        """Whether this is self-attention without a cache, whose mask hides each padded key."""
        is_self = self.queries == self.keys and not (self.cache or self.has_fixed_cache)
        return is_self and self.bare_mask.hidden_keys is not None

    @property
    def takes_chunks(self) -> bool:
        """Whether several rows may each append several tokens to a cache in one run."""
        is_causal = self.mask.band != Band()
        return self.cache is not None and is_causal and 1 not in (self.batch, self.queries)

    @property
    def only_hides_keys(self) -> bool:
        """Whether the bias is, or is likely to be, a mask and nothing else."""
        mask = self.mask
        is_mask = mask.band is not None or mask.levels is not None or mask.resembles is not None
        return is_mask and not self.position_bias

    @property
    def unrotated(self) -> tuple[View, ...]:
        """Query, key and value as they are before any rotary embedding."""
        turned = (
            (self.rotary.query, self.rotary.key)
            if self.rotary
            else (self.query.view, self.key.view)
        )
        return *turned, self.value.view

    @property
    def precision(self) -> Precision:
        return PRECISIONS[self.dtype]


def _static(size: Size) -> int:
    assert isinstance(size, int), "a head count that varies belongs in the batch"
    return size


class NotAttention(Refusal):
    """The Softmax serves something else, such as a classifier."""
