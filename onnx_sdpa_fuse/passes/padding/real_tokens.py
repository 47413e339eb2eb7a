"""The real tokens of a padded batch as one row, and the indices that describe them."""

import functools

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import Tensor, TokenMask
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, INT32, INT64
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.order import Order


class RealTokens:
    def __init__(self, builder: Builder, padding: TokenMask, padded: Tokens) -> None:
        self.builder, self.padded = builder, padded
        shape = (padded.batch, padded.length)
        flags = order.flags(builder, self._for_every_token(padding), padded)
        self.is_padding = builder.op("Equal", flags, self.number(0))
        self.flags = self._with_first_tokens(flags)
        is_graded = order.holds_other_numbers(builder, padding)
        if is_graded is not None:
            self.flags = builder.op("Where", is_graded, self.number(0), self.flags)
        flat = builder.reshape(self.flags, shape, (padded.count,))
        self.lengths = builder.sum(self.flags, 1)  # [batch, 1]
        back = builder.reshape(self._places(), shape, (padded.count,))
        found = builder.op("NonZero", flat)
        vector = builder.shape((-1,))
        if is_graded is not None:
            vector = builder.op("Add", vector, self._zero_unless_empty(found))
        forth = builder.op("Reshape", found, vector)
        self.order = Order(forth, back)
        self.count: Size = fresh(forth, 0)

    def number(self, number: int) -> ir.Value:
        return self.builder.constant(number, INT64)

    def _zero_unless_empty(self, found: ir.Value) -> ir.Value:
        """A mask of other numbers leaves no token. The host sees that, as it reads their count."""
        builder = self.builder
        is_empty = builder.op("Equal", builder.shape((fresh(found, 1),)), builder.shape((0,)))
        problem = "with --skip-padding, the mask must hold only 0 and 1"
        return builder.zero_or_failure(builder.cast(is_empty, INT64), problem)

    def _for_every_token(self, padding: TokenMask) -> TokenMask:
        """A mask may have dimensions of its own, and any of those may be 1."""
        builder, whole = self.builder, (self.padded.batch, 1, 1, self.padded.length)
        if padding.tensor.view.shape == whole:
            return padding
        is_real = order.differs(builder, padding, 1 - padding.visible)
        spread = builder.op("Expand", is_real, builder.shape(whole))
        return TokenMask(Tensor(View.of(spread, whole), BOOL), 1)

    def _with_first_tokens(self, real: ir.Value) -> ir.Value:
        """A row of nothing but padding keeps one token, as kernels may not take an empty one."""
        builder = self.builder
        is_empty = builder.op("Equal", builder.sum(real, 1), self.number(0))
        is_first = builder.op("Equal", builder.range(self.padded.length), self.number(0))
        return builder.op("Add", real, builder.cast(builder.op("And", is_empty, is_first), INT64))

    def _places(self) -> ir.Value:
        """Where each token stands without padding. Padding gets the place of a token of its row."""
        builder = self.builder
        starts = builder.op("CumSum", self.lengths, self.number(0), exclusive=1)
        seen = builder.op("CumSum", self.flags, self.number(1))
        within = builder.op("Sub", seen, builder.cast(builder.cast(seen, BOOL), INT64))
        return builder.op("Add", starts, within)

    @functools.cached_property
    def bounds(self) -> ir.Value:
        """[batch + 1] in int32: where each row starts, and where the last one ends."""
        builder, batch = self.builder, self.padded.batch
        lengths = builder.reshape(self.lengths, (batch, 1), (batch,))
        ends = builder.op("CumSum", lengths, self.number(0))
        return builder.cast(builder.op("Concat", builder.shape((0,)), ends, axis=0), INT32)

    @functools.cached_property
    def rows(self) -> ir.Value:
        """[count]: the row of each real token."""
        return self.builder.op("Div", self.order.forth, self.builder.on_device(self.padded.length))

    def offsets(self, length: Size) -> ir.Value:
        """[batch, length] in int32: each real token's place if rows were padded on the right."""
        builder, shape = self.builder, (self.padded.batch, length)
        whole = Tokens(1, shape[0] * length)
        is_front = builder.op("Less", builder.range(length), self.lengths)
        front = builder.reshape(builder.cast(is_front, INT64), shape, (1, whole.count))
        places = order.real_first(builder, front, whole).forth
        return builder.cast(builder.reshape(places, (whole.count,), shape), INT32)


def with_every_head(view: View, heads: int) -> View:
    """From [tokens, key heads, size] to [tokens, heads * size], with each head repeated."""
    count, own, size = view.shape
    group = sizes.derive("quotient", heads, own)
    repeated = view.reshape((count, own, 1, size)).expand((count, own, group, size))
    return repeated.reshape((count, heads * size))
