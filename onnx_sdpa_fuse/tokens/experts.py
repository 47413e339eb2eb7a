"""Prove that an expert which picks its tokens at run time still treats each token on its own.

TorchScript writes `torch.where(is_chosen)` as a NonZero. Its coordinates gather the chosen tokens,
and scatter the expert's results back to where each came from:

    slot, token = NonZero(is_chosen)
    rows = expert(Gather(x, token)) * Gather(Flatten(weights), token * slots + slot)
    y = ScatterElements(zeros, token, rows)
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    data_sources,
    element_inputs,
    inputs_with_role,
    kind,
    label,
    operand,
    operands,
    produced_by,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens.layout import Tokens, TokenStrides

_KEEPING_NUMBERS = operators.REARRANGING | {"Expand"}


class _Index(NamedTuple):
    """Integers that are `factor` times the place of a pick's token, plus less than `bound`."""

    factor: Size
    bound: Size


class _Picked(NamedTuple):
    """A tensor with an entry for each pick of one NonZero."""

    picks: Tokens  # One row of them.
    strides: TokenStrides
    indices: tuple[_Index, ...] = ()  # If it holds coordinates: one for each that it holds.


class Experts:
    def __init__(self, tokens: Tokens, facts: Facts) -> None:
        self._tokens, self._facts = tokens, facts
        self._picked: dict[ir.Value, _Picked] = {}

    def owns(self, node: ir.Node) -> bool:
        return kind(node) == "NonZero" or any(each in self._picked for each in element_inputs(node))

    def through(
        self, node: ir.Node, strides_of: Mapping[ir.Value, TokenStrides]
    ) -> dict[ir.Value, TokenStrides]:
        """Follow the picks through a node that is owned. Returns its results that hold tokens."""
        if kind(node) == "ScatterElements":
            return {node.outputs[0]: self._scattered(node, strides_of)}
        if kind(node) == "NonZero":
            self._picked[node.outputs[0]] = self._coordinates(node, strides_of)
        elif kind(node) == "Gather" and operand(node) in strides_of:
            self._picked[node.outputs[0]] = self._gathered(node, strides_of[operand(node)])
        else:
            self._picked |= {result: self._computed(node, result) for result in node.outputs}
        return {}

    def check_stay_within(self, inside: Container[ir.Node], live: Iterable[ir.Node]) -> None:
        """Neither the picks nor their number may be seen elsewhere: padding changes both."""
        counts = {each for one in self._picked.values() for each in sizes.symbols(one.picks.length)}

        def tells(value: ir.Value) -> bool:
            return value in self._picked or not counts.isdisjoint(self._symbols_held_by(value))

        for node in live if counts else ():
            told = [value for value in element_inputs(node) if tells(value)]
            if node in inside:  # It may read picks, and take their number for a shape.
                told = [value for value in told if value not in self._picked]
                told = [value for value in told if value not in inputs_with_role(node, "size")]
            elif self._facts.is_size(node.outputs[0]):
                told = []
            if told or any(tells(each) and each.is_graph_output() for each in node.outputs):
                raise Refusal(node, f"{label(node)} sees which tokens an expert has picked.")

    def _symbols_held_by(self, value: ir.Value) -> set[sizes.Symbol]:
        data = self._facts.raw(value).data
        if data is None or data.dtype != object:
            return set()
        return {symbol for size in self._facts.sizes(value) for symbol in sizes.symbols(size)}

    def _strides_along(self, value: ir.Value, axis: int, factor: Size) -> TokenStrides | None:
        """Return the strides if one axis holds all tokens in order, each with `factor` entries."""
        tokens, shape = self._tokens, self._facts.shape(value)
        if shape[axis] != tokens.count * factor:
            return None
        stride = factor * sizes.product(shape[axis + 1 :])
        return TokenStrides(0 if tokens.batch == 1 else tokens.length * stride, stride)

    def _coordinates(self, node: ir.Node, strides_of: Mapping[ir.Value, TokenStrides]) -> _Picked:
        mask, shape = operand(node), self._facts.shape(operand(node))
        indices = tuple(
            _Index(1, 1)
            if mask in strides_of and strides_of[mask] == self._strides_along(mask, axis, 1)
            else _Index(0, size)
            for axis, size in enumerate(shape)
        )
        if _Index(1, 1) not in indices:
            raise _mixes(node)
        count = self._facts.shape(node.outputs[0])[1]
        return _Picked(Tokens(1, count), TokenStrides(0, 1), indices)

    def _gathered(self, node: ir.Node, strides: TokenStrides) -> _Picked:
        """Each pick must read from its own token."""
        picked, index = self._picked[operand(node, 1)], self._index(operand(node, 1), node)
        wanted = self._strides_along(operand(node), self._facts.axis(node), index.factor)
        if strides != wanted or not sizes.at_most(index.bound, index.factor):
            raise _mixes(node)
        after = picked.picks.after(node, 1, picked.strides, node.outputs[0], self._facts)
        return _Picked(picked.picks, after)

    def _scattered(
        self, node: ir.Node, strides_of: Mapping[ir.Value, TokenStrides]
    ) -> TokenStrides:
        """Each pick must write to its own token."""
        target, places, rows = operands(node)
        axis = self._facts.axis(node)
        strides = self._strides_along(target, axis, 1)
        uncast = walk([target], lambda each: data_sources(each, operators.CASTS))
        is_uniform = any(produced_by(each, "ConstantOfShape") for each in uncast)
        is_alike = is_uniform or strides_of.get(target) == strides
        if strides is None or not is_alike or self._index(places, node) != _Index(1, 1):
            raise _mixes(node)
        picks = self._picked[places].picks
        for value in (places, rows):
            picked, shape = self._picked.get(value), self._facts.shape(value)
            if picked is None or picked.picks != picks:
                raise _mixes(node)
            if picks.axes(picked.strides, shape) != [(axis, 1)]:
                raise _mixes(node)
        if any(each.factor != 0 for each in self._picked[rows].indices):
            raise _mixes(node)
        return strides

    def _computed(self, node: ir.Node, result: ir.Value) -> _Picked:
        """The node may read picks of one NonZero, sizes and constants."""
        facts, found = self._facts, set()
        for index, value in enumerate(node.inputs):
            if value is None or value not in element_inputs(node):
                continue
            if picked := self._picked.get(value):
                after = picked.picks.after(node, index, picked.strides, result, facts)
                found.add((picked.picks, after))
            elif not (value in facts.constants or facts.is_size(value)):
                raise _mixes(node)
        if len(found) != 1:
            raise _mixes(node)
        return _Picked(*found.pop(), self._indices_after(node, result))

    def _indices_after(self, node: ir.Node, result: ir.Value) -> tuple[_Index, ...]:
        """The place of a token changes when tokens move, so it may only go into an index."""
        inputs = [self._picked[each].indices for each in operands(node) if each in self._picked]
        if all(index.factor == 0 for each in inputs for index in each):
            return inputs[0] if kind(node) in _KEEPING_NUMBERS else ()
        if kind(node) == "Split" and len(inputs[0]) == len(node.outputs):
            counts = {sizes.product(self._facts.shape(each)) for each in node.outputs}
            if counts == {self._picked[operand(node)].picks.length}:
                return (inputs[0][node.outputs.index(result)],)
        if kind(node) == "Transpose" or (kind(node) in _KEEPING_NUMBERS and len(inputs[0]) == 1):
            return inputs[0]
        if kind(node) == "Add":
            first, second = (self._index(each, node) for each in operands(node))
            return (_Index(first.factor + second.factor, first.bound + second.bound - 1),)
        if kind(node) == "Mul":
            index, times = self._index(operand(node), node), self._facts.size(operand(node, 1))
            if sizes.at_most(1, times):
                return (_Index(index.factor * times, (index.bound - 1) * times + 1),)
        raise _mixes(node)

    def _index(self, value: ir.Value, node: ir.Node) -> _Index:
        indices = self._picked[value].indices if value in self._picked else ()
        if len(indices) != 1:
            raise _mixes(node)
        return indices[0]


def _mixes(node: ir.Node) -> UnprovenError:
    return UnprovenError(f"{label(node)} mixes tokens, or may")
