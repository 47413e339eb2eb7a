"""Several tokens onto the past of a batch, on an operator that keeps its fast kernel for steps.

GroupQueryAttention takes a batch's tokens one at a time, or as a first prompt. So such a run
becomes a first prompt: each row's cached keys and values, and then its new tokens. In every other
run the cached part is empty, and the detour costs three small launches for each layer.
"""

import functools

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, INT64
from onnx_sdpa_fuse.passes.cache.fill import Fill, indicator, number, numbers
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens.layout import Tokens

# In a first prompt, the CPU's kernel counts on from one position for all rows.
_NEEDS_CUDA = (
    "this model takes several tokens in a batch only on CUDA; convert it with --device cpu"
)


class Replay:
    """With `sorts`, the detour also moves each row's real tokens to its front, and back."""

    def __init__(
        self, builder: Builder, fill: Fill, tokens: Tokens, capacity: int, *, sorts: bool
    ) -> None:
        self._builder, self._fill, self._tokens = builder, fill, tokens
        self._reading = fill.reading if sorts else None
        batch, length = tokens.batch, tokens.length
        # The operator also takes a run of the whole capacity for a first prompt.
        is_prompt = sizes.derive("max", (batch - 1) * (length - 1), length + 1 - capacity)
        self._is_prompt = indicator(is_prompt)
        width = fill.reading.width if fill.reading else capacity
        self._cached: Size = self._is_prompt * (width - length)
        self._length = self._cached + length
        self.total = capacity + self._is_prompt * (self._length - capacity)
        # How many of each row's cached tokens do not come again.
        self._staying = builder.op("Mul", fill.past, number(builder, 1 - self._is_prompt))

    @property
    def keys(self) -> ir.Value:
        return self._builder.op("Add", self._staying, number(self._builder, self._length))

    def columns(self) -> tuple[ir.Value, Size]:
        """Return the column of each query that the operator gets, if all rows have one past."""
        builder = self._builder
        first = builder.op("Reshape", builder.slice(self._staying, 0, 0, 1), builder.shape((1,)))
        return builder.op(
            "Add", builder.range(self._length), builder.cast(first, INT64)
        ), self._length

    @functools.cached_property
    def _places(self) -> ir.Value:
        """[batch, length]: each new token's place in its row. Padding shares the next one."""
        builder, fill = self._builder, self._fill
        counted = numbers(builder, 0, self._tokens.length)
        slots = self._reading.slots if self._reading else builder.op("Add", fill.past, counted)
        return builder.cast(builder.op("Sub", slots, self._staying), INT64)

    def _by_row(self, first: Size, count: Size) -> ir.Value:
        """Return [batch, count] of integers, which count on from `first`."""
        builder, batch = self._builder, self._tokens.batch
        flat = builder.op("Range", *map(builder.scalar, (first, first + batch * count, 1)))
        return builder.op("Reshape", flat, builder.shape((batch, -1)))

    @functools.cached_property
    def _sources(self) -> ir.Value:
        """[batch, prompt]: indices into one blank token, the new tokens, and the cached ones."""
        builder, tokens, targets = self._builder, self._tokens, self._places
        if self._reading is not None:  # Padding goes to a last column, which is dropped.
            is_real = builder.cast(self._reading.real, BOOL)
            targets = builder.op("Where", is_real, targets, builder.constant(-1, INT64))
        blanks = builder.filled((tokens.batch, tokens.length + 1), 0, INT64)
        before = builder.op("Concat", self._by_row(tokens.count + 1, self._cached), blanks, axis=1)
        new = self._by_row(1, tokens.length)
        return builder.slice(builder.op("ScatterElements", before, targets, new, axis=1), 1, 0, -1)

    def _spread(self, blank: ir.Value, new: ir.Value, cached: ir.Value) -> ir.Value:
        builder = self._builder
        return builder.op("Gather", builder.op("Concat", blank, new, cached, axis=0), self._sources)

    def prompt(self, block: Block, joined: ir.Value, pasts: list[ir.Value]) -> ir.Value:
        """`joined` holds each new token's query, key and value. Cached ones get queries of 0."""
        builder, size = self._builder, block.head_size
        width = (block.heads + 2 * block.kv_heads) * size
        queries = builder.filled((block.batch, block.heads, self._cached, size), 0, block.dtype)
        parts = (builder.slice(each, 2, 0, self._cached) for each in pasts)
        by_head = builder.op("Concat", queries, *parts, axis=1)
        cached = builder.op("Transpose", by_head, perm=(0, 2, 1, 3))
        new, cached = (
            builder.op("Reshape", e, builder.shape((-1, width))) for e in (joined, cached)
        )
        return self._spread(builder.filled((1, width), 0, block.dtype), new, cached)

    def angles(
        self, inputs: dict[str, ir.Value], pairs: Size, dtype: ir.DataType
    ) -> dict[str, ir.Value]:
        """Cached keys are rotated already, so they get a new first row with the angle 0."""
        builder = self._builder
        tables = {
            role: builder.op(
                "Concat", builder.filled((1, pairs), first, dtype), inputs[role], axis=0
            )
            for role, first in (("cos", 1), ("sin", 0))
        }
        new = builder.op("Reshape", inputs["positions"], builder.shape((-1,)))
        new = builder.op("Add", new, builder.constant(1, INT64))
        cached = builder.filled((self._tokens.batch * self._cached,), 0, INT64)
        positions = self._spread(builder.shape((0,)), new, cached)
        # Without the Cast, onnxruntime makes a Slice of this Gather, and no Slice fails.
        is_prompt = builder.cast(number(builder, self._is_prompt), INT64)
        zero = builder.zero_or_failure(is_prompt, _NEEDS_CUDA)
        return {**tables, "positions": builder.op("Add", positions, zero)}

    def results(self, output: ir.Value, width: Size) -> ir.Value:
        """Return the rows of the operator's `output` that belong to the new tokens."""
        builder, rows = self._builder, self._tokens.batch * self._length
        starts = builder.op("Range", *map(builder.scalar, (0, rows, self._length)))
        own = builder.op("Add", builder.op("Reshape", starts, builder.shape((-1, 1))), self._places)
        return builder.op("Gather", builder.op("Reshape", output, builder.shape((-1, width))), own)


def with_head_norms(builder: Builder, block: Block, joined: ir.Value) -> ir.Value:
    """Apply the norms of query and key here, as cached keys must not meet them again.

    One norm for all heads, and one choice, take half the launches of a product and a norm for each.
    """
    assert block.rotary is not None
    counts = block.heads, block.kv_heads, block.kv_heads
    by_head = builder.op("Reshape", joined, builder.shape((-1, sum(counts), block.head_size)))
    query, key = block.rotary.norms
    gains = [
        builder.op("Expand", norm.gain, builder.shape((1, count, 1)))
        for norm, count in zip((query, key, key), counts, strict=True)
    ]
    gain, result = builder.op("Concat", *gains, axis=1), by_head
    for epsilon in dict.fromkeys((query.epsilon, key.epsilon)):
        is_its_own = np.repeat([query.epsilon == epsilon, key.epsilon == epsilon, False], counts)
        normed = builder.op("SimplifiedLayerNormalization", by_head, gain, epsilon=epsilon)
        result = builder.op("Where", builder.constant(is_its_own[:, None], BOOL), normed, result)
    width = sum(counts) * block.head_size
    return builder.op("Reshape", result, builder.shape((-1, block.queries, width)))
