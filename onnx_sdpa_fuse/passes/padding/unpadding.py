"""A region of layers on one row that holds all the real tokens of the batch."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, name_of, operand, readers, role_of
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT32, INT64
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.layout import TokenLayout, Tokens
from onnx_sdpa_fuse.tokens.order import Order
from onnx_sdpa_fuse.tokens.region import TokenRegion, operand_values


@dataclass(frozen=True)
class Unpadding:
    region: TokenRegion
    unpadded: Sequence[Block]  # The blocks that take real tokens only.

    @property
    def padding(self) -> TokenMask:
        found = self.region.blocks[0].bare_mask.padding
        assert found is not None
        return found

    @property
    def padded(self) -> list[Block]:
        return [block for block in self.region.blocks if block not in self.unpadded]

    @functools.cached_property
    def values(self) -> dict[ir.Value, None]:
        """Those that lose their padding."""
        whole = {each.value for block in self.padded for each in block.results}
        return {value: None for value in self.region.strides_of if value not in whole}


def has_plain_rows(block: Block, region: TokenRegion) -> bool:
    """Whether each token's channels are in the order of the heads, going in and coming out."""

    def rows(view: View, value: ir.Value) -> View:
        return region.tokens.first(region.layout(value)).apply(view)

    for tensor, value in zip(map(block.operand, OPERANDS), operand_values(block), strict=True):
        stored = rows(region.layout(value).view, value)
        is_same = stored.factors == tensor.view.transpose((0, 2, 1, 3)).factors
        if not (is_same and tensor.view.base is value and tensor.dtype == block.dtype):
            return False
    return all(rows(each.tensor.view, each.value).is_plain for each in block.results)


def emit_unpadding(unpadding: Unpadding, analyses: Analyses, edit: Edit) -> None:
    fold_shape_readers(
        edit,
        analyses,
        (*unpadding.values, *(v for block in unpadding.unpadded for v in block.bypassed)),
    )
    _Emitter(unpadding, edit).emit()


class _Emitter:
    def __init__(self, unpadding: Unpadding, edit: Edit) -> None:
        self._unpadding, self._region, self._edit = unpadding, unpadding.region, edit
        builder = self._builder = edit.builder(unpadding.region.graph)
        tokens = self._tokens = unpadding.region.tokens
        kept = self._with_first_tokens(order.flags(builder, unpadding.padding, tokens))
        flat = builder.reshape(kept, (tokens.batch, tokens.length), (tokens.count,))
        self._lengths = builder.sum(kept, 1)
        back = builder.reshape(self._places(kept), (tokens.batch, tokens.length), (tokens.count,))
        self._order = Order(
            builder.op("Reshape", builder.op("NonZero", flat), builder.shape((-1,))), back
        )
        self._real = Tokens(1, fresh(self._order.forth, 0))
        # Unpadded attention has no bias, and so cannot weigh tokens by a mask that holds 0.5.
        self._is_graded = (
            order.holds_other_numbers(builder, unpadding.padding) if unpadding.unpadded else None
        )

    def _number(self, number: int) -> ir.Value:
        return self._builder.constant(number, INT64)

    def _places(self, kept: ir.Value) -> ir.Value:
        """Where each token stands without padding. Padding gets the place of a token of its row."""
        builder = self._builder
        starts = builder.op("CumSum", self._lengths, self._number(0), exclusive=1)
        seen = builder.op("CumSum", kept, self._number(1))
        within = builder.op("Sub", seen, builder.cast(builder.cast(seen, BOOL), INT64))
        return builder.op("Add", starts, within)

    def _with_first_tokens(self, real: ir.Value) -> ir.Value:
        """A row of nothing but padding keeps one token, as kernels may not take an empty one."""
        builder = self._builder
        is_empty = builder.op("Equal", builder.sum(real, 1), self._number(0))
        is_first = builder.op("Equal", builder.range(self._tokens.length), self._number(0))
        return builder.op("Add", real, builder.cast(builder.op("And", is_empty, is_first), INT64))

    def emit(self) -> None:
        region, edit, values = self._region, self._edit, self._unpadding.values
        for (node, index), layout in region.entries.items():
            edit.replace_input(node, index, self._dropped(layout))
        for node in region.nodes:
            for index, value in enumerate(node.inputs):
                if value is not None and value in region.strides_of and value not in values:
                    edit.replace_input(node, index, self._dropped(region.layout(value)))

                if role_of(node, index) in ("cos", "sin"):
                    edit.replace_input(node, index, self._long_table(operand(node, index)))
        for node in (each for each in region.nodes if kind(each) in ("Reshape", "Expand")):
            shape = self._unpadded(region.layout(node.outputs[0])).view.shape
            edit.replace_input(node, 1, self._builder.shape(shape))
        exits = {value: users for value, users in region.exits.items() if value in values}
        for value in (each for block in self._unpadding.padded for each in operand_values(block)):
            exits[value] = [node for node in readers(value) if node not in region.nodes]
        for value, users in exits.items():
            edit.insert_after(value, self._restored(region.layout(value)), users)
        for block in self._unpadding.unpadded:
            self._attend(block)
        for value in values.keys() - exits.keys():
            value.shape = None

    def _long_table(self, table: ir.Value) -> ir.Value:
        facts = self._region.facts
        view, dtype = View.of(table, facts.shape(table)), facts.dtype(table) or FLOAT
        return self._builder.long_table(view, self._tokens.count, dtype)

    def _unpadded(self, layout: TokenLayout) -> TokenLayout:
        return self._tokens.unpadded(layout, self._real.length)

    def _dropped(self, layout: TokenLayout) -> ir.Value:
        rows = order.by_token(self._builder, layout, self._tokens)
        rows = order.picked(self._builder, rows, self._order.forth, order.DROPS)
        return order.laid_out(self._builder, rows, self._unpadded(layout), self._real)

    def _restored(self, layout: TokenLayout) -> ir.Value:
        rows = order.by_token(self._builder, self._unpadded(layout), self._real)
        if self._is_graded is not None:
            dtype = self._region.facts.dtype(base_value(layout.view)) or FLOAT
            rows = order.spoiled_if(self._builder, self._is_graded, rows, dtype)
        rows = order.picked(self._builder, rows, self._order.back, order.RESTORES)
        return order.laid_out(self._builder, rows, layout, self._tokens)

    def _attend(self, block: Block) -> None:
        builder, region = self._builder, self._region
        tensors = (
            order.by_token(builder, self._unpadded(region.layout(v)), self._real)
            for v in operand_values(block)
        )
        rows = builder.call(
            operators.PACKED_MULTI_HEAD, *tensors, None, *self._bookkeeping(), num_heads=block.heads
        )
        rows.dtype = block.dtype
        if node := rows.producer():
            node.name = f"{name_of(block.node)}/{node.name}"
        for each in reversed(block.results):
            typed = (
                rows if each.tensor.dtype == block.dtype else builder.cast(rows, each.tensor.dtype)
            )
            self._edit.replace(
                each.value,
                order.laid_out(
                    builder, typed, self._unpadded(region.layout(each.value)), self._real
                ),
            )

    def _bookkeeping(self) -> Iterator[ir.Value]:
        """Where each token would stand in a right-padded batch, and where each row starts."""
        builder, tokens = self._builder, self._tokens
        is_front = builder.op("Less", builder.range(tokens.length), self._lengths)
        shape, whole = (tokens.batch, tokens.length), Tokens(1, tokens.count)
        front = builder.reshape(builder.cast(is_front, INT64), shape, (1, tokens.count))
        strides_of = order.real_first(builder, front, whole).forth
        yield builder.cast(builder.reshape(strides_of, (tokens.count,), shape), INT32)
        ends = builder.op(
            "CumSum",
            builder.reshape(self._lengths, (tokens.batch, 1), (tokens.batch,)),
            self._number(0),
        )
        yield builder.cast(builder.op("Concat", builder.shape((0,)), ends, axis=0), INT32)
