"""Prove that nothing after a region lets its padded positions into a result that is not theirs.

Skipping padding and sharing a cache both change what padded positions hold. From the region's
exits to the model's outputs, each reader of such a value must keep the tokens apart, overwrite the
padding, hide it as the keys of attention, or pick one token from each row for good.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.readers import entries_into
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import axis_map
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import Select, Tensor, TokenMask
from onnx_sdpa_fuse.facts.linear import is_linear_result
from onnx_sdpa_fuse.facts.masks import Masks, given
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import (
    graph_of,
    kind,
    label,
    only_describes,
    operand,
    produced_by,
    role_of,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.cases import Read
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.layout import TokenLayout, TokenStrides
from onnx_sdpa_fuse.tokens.region import TokenRegion, token_results

_MOST_FACTORS = 4


class Heads(NamedTuple):
    """The readers that see padding under some masks only."""

    picks: dict[ir.Node, TokenLayout]  # Of one token from each row, which may be padding.
    blocks: list[Block]  # They hide the padding, unless a row has nothing else.
    overwritten: set[ir.Value]  # Their padded positions are set by the mask, and so do not change.


def check_padding_is_unread(
    region: TokenRegion, padding: TokenMask, blocks: Sequence[Block]
) -> Heads:
    """Raise a `Refusal` that names a node through which padding would reach other tokens."""
    return _Readers(region, padding, blocks).check()


class _Readers:
    def __init__(self, region: TokenRegion, padding: TokenMask, blocks: Sequence[Block]) -> None:
        self._region, self._facts, self._tokens = region, region.facts, region.tokens
        self._padding = mask_origin(padding, region.facts)
        self._strides = {value: region.strides_of[value] for value in region.exits}
        self._entries = region.entries_of_blocks
        self._heads = Heads({}, [], set())
        masked = (block for block in blocks if self._is_the_padding(block.bare_mask.padding))
        self._hidden = {each: block for block in masked for each in self._hidden_by(block)}

    def _hidden_by(self, block: Block) -> Iterator[tuple[ir.Value, TokenStrides]]:
        """Yield the keys and values that only `block` reads, with the strides of its keys."""
        query = base_value(block.query.view)
        for view in (block.key.view, block.value.view):
            value = base_value(view)
            if block.keys == self._tokens.length and value is not query:
                with contextlib.suppress(UnprovenError):
                    if entries_into(block, value):
                        yield value, self._tokens.in_base(view, 0, 2)

    def check(self) -> Heads:
        list(walk(self._region.exits, self._changed_results))
        for pick in self._heads.picks:
            # The picked token may be padding, and so must not be handed back to the others.
            if any(map(self._is_spread, walk(pick.outputs, self._results_of_readers))):
                raise _reads_padding(pick)
        return self._heads

    def _results_of_readers(self, value: ir.Value) -> Iterator[ir.Value]:
        for node in filter(self._facts.is_live, queries.readers(value)):
            yield from node.outputs

    def _is_spread(self, value: ir.Value) -> bool:
        """Whether a reader of `value` gives it one more axis that is as long as the tokens'."""
        facts, length = self._facts, self._tokens.length
        for result in self._results_of_readers(value):
            if result in self._strides:
                return True
            # A layer's width may equal a static length by chance.
            if is_linear_result(result, facts) or length == 1:
                continue
            if facts.has_shape(value) and facts.has_shape(result):
                before, after = (facts.shape(each).count(length) for each in (value, result))
                if after > before:
                    return True
        return False

    def _changed_results(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield the values that differ at padded positions because `value` does."""
        if block := self._hidden.get((value, self._strides[value])):
            if block not in (*self._heads.blocks, *self._region.blocks):
                self._heads.blocks.append(block)
            return
        yield from self._leaving_a_branch(value)
        users = self._region.exits.get(value)
        for node, index in value.uses():
            is_outside = users is None or node in users
            if is_outside and self._facts.is_live(node) and not only_describes(node, value):
                if node in self._entries.get((value, self._strides[value]), ()):
                    continue
                try:
                    found = self._through(node, index, value)
                except UnprovenError as error:
                    raise _reads_padding(node) from error
                yield from (self._note(each, strides, node) for each, strides in found.items())

    def _note(self, value: ir.Value, strides: TokenStrides, node: ir.Node) -> ir.Value:
        if self._strides.setdefault(value, strides) != strides:
            # It pairs each token with every other, as a Gram matrix does.
            raise _reads_padding(node)
        return value

    def _leaving_a_branch(self, value: ir.Value) -> Iterator[ir.Value]:
        graph = graph_of(value)
        if graph is self._region.graph and value.is_graph_output():
            return
        for holder in self._region.graph.all_nodes() if value.is_graph_output() else ():
            if graph not in queries.subgraphs(holder):
                continue
            if kind(holder) != "If":
                raise _reads_padding(holder)
            for inner, outer in zip(graph.outputs, holder.outputs, strict=True):
                if inner is not value:
                    continue
                facts = self._facts
                if not facts.has_shape(outer) or facts.shape(outer) != facts.shape(inner):
                    raise _reads_padding(holder)
                yield self._note(outer, self._strides[value], holder)

    def _through(self, node: ir.Node, index: int, value: ir.Value) -> dict[ir.Value, TokenStrides]:
        strides = self._strides[value]
        if role_of(node, index) == "data" and self._picks_single_tokens(node, value, strides):
            self._heads.picks[node] = TokenLayout(View.of(value, self._facts.shape(value)), strides)
            return {}
        found = {
            result: self._tokens.after(node, index, strides, result, self._facts)
            for result in token_results(node)
        }
        if self._overwrites_padding(node, index, found[node.outputs[0]]):
            self._heads.overwritten.add(node.outputs[0])
            return {}
        return found

    def _picks_single_tokens(self, node: ir.Node, value: ir.Value, strides: TokenStrides) -> bool:
        """Whether `node` takes one token from each row, as a classifier takes the first."""
        if kind(node) not in ("Gather", "Slice", "GatherElements", "GatherND"):
            return False
        shape, result = self._facts.shape(value), self._facts.shape(node.outputs[0])
        token_axis, _ = self._tokens.axes(strides, shape)[-1]
        kept = axis_map(node, 0, self._facts)
        if token_axis in kept or shape[token_axis] not in (self._tokens.length, self._tokens.count):
            return False
        if kind(node) in ("Slice", "GatherElements"):
            return result[token_axis] == 1
        picks = sizes.product(size for axis, size in enumerate(result) if axis not in kept.values())
        # Where the indices choose the row as well, there is one of them for each row.
        chooses_rows = any(axis not in kept for axis, _ in self._tokens.axes(strides, shape)[:-1])
        return picks == 1 or (chooses_rows and picks == self._tokens.batch)

    def _overwrites_padding(self, node: ir.Node, index: int, strides: TokenStrides) -> bool:
        """Whether `node` multiplies or selects by the padding mask, as mean pooling does."""
        if kind(node) == "Mul":
            return self._is_zero_at_padding(node, 1 - index, strides)
        return kind(node) == "Where" and index > 0 and self._selects(node, 0, strides, index == 1)

    def _is_zero_at_padding(
        self, node: ir.Node, index: int, strides: TokenStrides, depth: int = 0
    ) -> bool:
        if self._selects(node, index, strides, keeps_on=True):
            return True
        factor, product = operand(node, index), produced_by(operand(node, index), "Mul")
        layout = self._tokens.before(node, index, strides, self._facts)
        if product is None or layout is None or depth > _MOST_FACTORS:
            return False
        return layout.view.shape == self._facts.shape(factor) and any(
            self._is_zero_at_padding(product, each, layout.strides, depth + 1) for each in (0, 1)
        )

    def _selects(self, node: ir.Node, index: int, strides: TokenStrides, keeps_on: bool) -> bool:
        """Whether one input of `node` is `keeps_on` at real tokens only."""
        layout = self._tokens.before(node, index, strides, self._facts)
        if layout is None:
            return False
        batch, tokens, rest = (rows := self._tokens.first(layout).apply(layout.view)).axes
        view = rows.with_axes((batch, (), rest, tokens))  # As if it were a mask of scores.
        dtype = self._facts.dtype(operand(node, index)) or FLOAT
        step = Select(Tensor(view, dtype), keeps_on, -math.inf)
        meaning = Masks(self._facts).meaning((step,), view.shape, False)
        return self._is_the_padding(meaning.padding) or self._is_at_new_tokens(step, view.shape)

    def _is_at_new_tokens(self, step: Select, shape: Shape) -> bool:
        """Whether `step` hides by the last columns of a mask that also covers a past."""
        masks, (mask, is_zero) = Masks(self._facts), self._padding
        row, _, _, token = masks.index(shape)
        own = Read(mask, (row, self._region.blocks[0].past + token))
        at_padding = given(masks.cases((step,), shape, reads_inputs=True), {mask: 1 - is_zero})
        reads_its_own = all(list(case.answers) == [own] for case in at_padding)
        return bool(at_padding) and reads_its_own and all(hides(each.leaf) for each in at_padding)

    def _is_the_padding(self, mask: TokenMask | None) -> bool:
        return mask is not None and mask_origin(mask, self._facts) == self._padding


def mask_origin(mask: TokenMask, facts: Facts) -> tuple[ir.Value, bool]:
    """Return the earliest spelling of `mask`, and whether that holds 0 at padding."""
    value, is_zero = base_value(mask.tensor.view), bool(mask.visible)
    while node := value.producer():
        if kind(node) == "Not" or _compares_with_zero(node, facts):
            is_zero = not is_zero
        elif not _keeps_zeros(node, facts):
            break
        value = operand(node)
    return facts.original(value), is_zero


def _compares_with_zero(node: ir.Node, facts: Facts) -> bool:
    return kind(node) == "Equal" and facts.number(operand(node, 1)) == 0


def _keeps_zeros(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` has zeros just where its input has, in the same order."""
    if kind(node) in operators.CASTS:
        source = facts.dtype(operand(node)) or FLOAT
        return facts.dtype(node.outputs[0]) == BOOL or not source.is_floating_point()
    return kind(node) in operators.RESHAPES | {"Identity"}


def _reads_padding(node: ir.Node) -> Refusal:
    return Refusal(node, f"{label(node)} reads padded positions, which would change.")
