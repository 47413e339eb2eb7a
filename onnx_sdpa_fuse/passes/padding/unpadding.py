"""A region of layers on one row that holds all the real tokens of the batch."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.attention.sources import operand_values
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, name_of, only_describes, operand, readers, role_of
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.padding.forms import Form
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.heads import Head
from onnx_sdpa_fuse.tokens.layout import TokenLayout, Tokens
from onnx_sdpa_fuse.tokens.region import TokenRegion


@dataclass(frozen=True)
class Unpadding:
    region: TokenRegion
    unpadded: Mapping[Block, Form]  # The blocks that take real tokens only.
    heads: Sequence[Head] = ()

    @property
    def padding(self) -> TokenMask:
        found = self.region.blocks[0].bare_mask.hidden_keys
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

    @functools.cached_property
    def measured(self) -> list[ir.Value]:
        """Those that are computed from `values` outside the region, and whose shape is read.

        No output needs their elements, so their padding is not put back.
        """
        region = self.region
        restored = {value for block in self.padded for value in operand_values(block)}

        def results(value: ir.Value) -> list[ir.Value]:
            users = () if value in restored else readers(value)
            nodes = (node for node in users if node not in region.exits.get(value, ()))
            return [
                each for node in nodes for each in node.outputs if each not in region.strides_of
            ]

        return [
            value
            for value in walk(self.values, results)
            if value not in self.values and _is_described(value, region.facts)
        ]


def _is_described(value: ir.Value, facts: Facts) -> bool:
    return any(only_describes(node, value) and facts.is_live(node) for node in value.consumers())


def emit_unpadding(unpadding: Unpadding, analyses: Analyses, edit: Edit) -> RealTokens:
    bypassed = [value for block in unpadding.unpadded for value in block.bypassed]
    changed = dict.fromkeys((*unpadding.values, *bypassed, *unpadding.measured))
    fold_shape_readers(edit, analyses, changed)
    return _Emitter(unpadding, edit).emit()


class _Emitter:
    def __init__(self, unpadding: Unpadding, edit: Edit) -> None:
        self._unpadding, self._region, self._edit = unpadding, unpadding.region, edit
        builder = self._builder = edit.builder(unpadding.region.graph)
        self._tokens = unpadding.region.tokens
        self._real_tokens = RealTokens(builder, unpadding.padding, self._tokens)
        self._order, self._real = self._real_tokens.order, Tokens(1, self._real_tokens.count)

    def emit(self) -> RealTokens:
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
        for block, form in self._unpadding.unpadded.items():
            self._attend(block, form)
        for value in values.keys() - exits.keys():
            value.shape = None
        return self._real_tokens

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
        rows = order.picked(self._builder, rows, self._order.back, order.RESTORES)
        return order.laid_out(self._builder, rows, layout, self._tokens)

    def _attend(self, block: Block, form: Form) -> None:
        builder, region, count = self._builder, self._region, self._real.length
        tensors = []
        for value, role in zip(operand_values(block), OPERANDS, strict=True):
            _, heads, _, size = block.operand(role).view.shape
            rows = order.by_token(builder, self._unpadded(region.layout(value)), self._real)
            tensors.append(View.of(rows, (count, heads * size)).reshape((count, heads, size)))
        rows = form.emit(self._real_tokens, block, tensors)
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
