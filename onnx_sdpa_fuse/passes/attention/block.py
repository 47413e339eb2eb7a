"""The description of one attention block: all that matching and emitting share.

A block computes `softmax(cap(scale * query @ key.T) + bias) @ value`.
"""

from __future__ import annotations

import abc
import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import NO_MASK, BiasStep, Mask, Scale, Select, Tensor
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import HALF_TYPES
from onnx_sdpa_fuse.passes.base import Refusal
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


class Feeder(abc.ABC):
    """A computation just before a block that has a faster form, such as a rotary embedding.

    A block describes the original graph. `emit` gives the block that reads the faster form.
    """

    title: ClassVar[str]
    operator: ClassVar[str]
    node: ir.Node  # The last of its original nodes.
    bypassed: tuple[ir.Value, ...]

    @abc.abstractmethod
    def emit(self, builder: Builder, block: Block) -> Block: ...

    def replacements(self, builder: Builder) -> dict[ir.Value, ir.Value]:
        """For the original values that others than the block may read."""
        return {}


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
    # A power of two that their product stays under. It moves to the scale, lest 16 bits overflow.
    query_scale_bound: float = 1.0
    cap: float | None = None
    bias: tuple[BiasStep, ...] = ()
    mask: Mask = NO_MASK
    sink: Tensor | None = None  # [batch, heads, queries, 1]
    zeroes_empty_rows: bool = False  # Rows whose bias is all -inf give zeros, not NaN.
    # A mask on the weights that comes to multiplying each row by the mask's largest entry there.
    second_mask: Select | None = None
    has_wide_scores: bool = False  # A 16-bit block whose product was taken in float32.
    cache: Cache | None = None
    has_fixed_cache: bool = False
    feeders: tuple[Feeder, ...] = ()
    projection: Projection | None = None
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
    def is_half(self) -> bool:
        return self.dtype in HALF_TYPES


def _static(size: Size) -> int:
    assert isinstance(size, int), "a head count that varies belongs in the batch"
    return size


class NotAttention(Refusal):
    """The Softmax serves something else, such as a classifier."""
