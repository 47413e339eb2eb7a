"""Gated experts whose weights are gathered for each token: a row for each choice of each token."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges, split_lengths
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands, optional_input
from onnx_sdpa_fuse.passes.layers.experts.routers import Router
from onnx_sdpa_fuse.passes.layers.experts.rows import maker, origin, paired
from onnx_sdpa_fuse.symbolic.sizes import Size

_GATHERS = ("Gather", "GatherND")


class Layer(NamedTuple):
    """One linear layer of every expert, or some of its outputs."""

    source: ir.Value
    weights: ir.Value  # [experts, outputs, inputs], or else the last two the other way round.
    is_transposed: bool
    bias: ir.Value | None  # [experts, outputs]
    inputs: int
    outputs: range
    result: ir.Value


class Experts(NamedTuple):
    """`down(g * sigmoid(slope * g) * (u + shift))`, where a limit may cut off `g` and `u` first."""

    tokens: ir.Value
    gate: Layer
    up: Layer
    down: Layer
    slope: float
    shift: float
    limit: float | None


def is_gathered_layer(value: ir.Value, facts: Facts) -> bool:
    bias = maker(value, facts, "Add")
    products = (maker(each, facts, "MatMul") for each in (operands(bias) if bias else [value]))
    return any(maker(v, facts, *_GATHERS) for each in products if each for v in operands(each))


def experts_of(result: ir.Value, router: Router, facts: Facts) -> Experts:
    return _Reader(router, facts).experts(result)


class _Reader:
    def __init__(self, router: Router, facts: Facts) -> None:
        self._router, self._facts = router, facts
        self._rows = router.tokens * router.chosen

    def experts(self, result: ir.Value) -> Experts:
        facts, down = self._facts, self._layer(result)
        product = maker(down.source, facts, "Mul")
        factors = paired(product, facts) if product else []
        gated = [each for each in factors if maker(each, facts, operators.QUICK_GELU)]
        if len(gated) != 1:
            raise UnprovenError("its experts are not gated by a SiLU")
        activation = maker(gated[0], facts, operators.QUICK_GELU)
        assert activation is not None
        shifted, shift = self._without_shift(next(each for each in factors if each is not gated[0]))
        (gate, above), (up, around) = map(self._without_limits, (operand(activation), shifted))
        limit = above[1]
        cut_off = ((None, limit), (-limit, limit)) if limit and limit > 0 else ((None, None),) * 2
        if (above, around) != cut_off:
            raise UnprovenError("its gate and its other factor are not cut off alike")
        first, second = self._part(gate), self._part(up)
        tokens = self._tokens(first)
        is_one = origin(tokens, facts) is origin(self._tokens(second), facts)
        if not is_one or first.inputs != len(down.outputs):
            raise UnprovenError("its experts do not map each token to one of the same width")
        if {len(first.outputs), len(second.outputs)} != {down.inputs}:
            raise UnprovenError("its layers differ in width")
        slope = attribute(activation, "alpha", 1.702)
        return Experts(tokens, first, second, down, slope, shift, limit)

    def _without_shift(self, value: ir.Value) -> tuple[ir.Value, float]:
        facts = self._facts
        node = maker(value, facts, "Add")
        for one, other in (operands(node), operands(node)[::-1]) if node else ():
            number = facts.number(other)
            if number is not None and facts.shape(one) == facts.shape(origin(value, facts)):
                return one, number
        return value, 0.0

    def _without_limits(self, value: ir.Value) -> tuple[ir.Value, tuple[float | None, ...]]:
        if (node := maker(value, self._facts, "Clip")) is None:
            return value, (None, None)
        given = [optional_input(node, each) for each in (1, 2)]
        limits = tuple(None if each is None else self._facts.number(each) for each in given)
        if node.attributes or limits.count(None) != given.count(None):
            raise UnprovenError("its limits are not fixed")
        return operand(node), limits

    def _part(self, value: ir.Value) -> Layer:
        """A layer, or those of its outputs that a Split or a Slice keeps."""
        facts, cut = self._facts, maker(value, self._facts, "Split", "Slice")
        if cut is None:
            return self._layer(value)
        whole, shape, kept = (
            self._layer(operand(cut)),
            facts.shape(operand(cut)),
            origin(value, facts),
        )
        start: Size | None
        if kind(cut) == "Split":
            start = sum(split_lengths(cut, facts)[: cut.outputs.index(kept)])
            axes, step = [facts.axis(cut)], 1
        else:
            ranges = slice_ranges(cut, facts)
            axes, (start, _, step) = list(ranges), next(iter(ranges.values()))
        count = facts.shape(kept)[-1]
        is_of_outputs = axes == [len(shape) - 1] and shape[-1] == len(whole.outputs)
        if not (is_of_outputs and isinstance(start, int) and isinstance(count, int) and step > 0):
            raise UnprovenError("its gate is no part of a layer's outputs")
        return whole._replace(outputs=whole.outputs[start::step][:count])

    def _layer(self, value: ir.Value) -> Layer:
        facts, bias, result = self._facts, None, origin(value, self._facts)
        if total := maker(value, facts, "Add"):
            value, term = sorted(paired(total, facts), key=lambda v: not maker(v, facts, "MatMul"))
            bias = self._table(term)
        if (product := maker(value, facts, "MatMul")) is None:
            raise UnprovenError("its experts are no linear layers")
        is_transposed = maker(operand(product, 1), facts, *_GATHERS) is not None
        weights, source = operands(product)[:: -1 if is_transposed else 1]
        table = self._table(weights)
        _, *sides = facts.shape(table)
        outputs, inputs = sides[:: -1 if is_transposed else 1] if len(sides) == 2 else (None, None)
        if not (isinstance(outputs, int) and isinstance(inputs, int)):
            raise UnprovenError("its experts have no matrix each")
        vector = (1, inputs) if is_transposed else (inputs, 1)
        shapes = [facts.shape(each) for each in (weights, source)]
        if shapes != [(self._rows, *sides), (self._rows, *vector)]:
            raise UnprovenError("it does not multiply each choice by its own matrix")
        if bias is not None and facts.shape(bias)[1:] != (outputs,):
            raise UnprovenError("its experts have no bias for each output")
        return Layer(source, table, is_transposed, bias, inputs, range(outputs), result)

    def _table(self, gathered: ir.Value) -> ir.Value:
        """Return the stored tensor from which `gathered` takes the entry of each choice."""
        facts, node = self._facts, maker(gathered, self._facts, *_GATHERS)
        if node is None or self._unclamped(operand(node, 1)) is not self._router.choices:
            raise UnprovenError("its weights are not those of the chosen experts")
        table, indices = operands(node)
        if kind(node) == "Gather":
            is_by_expert = facts.axis(node) == 0
        else:
            is_by_expert = facts.shape(indices)[-1] == 1 and not attribute(node, "batch_dims")
        if not is_by_expert or facts.shape(table)[0] != self._router.experts:
            raise UnprovenError("it does not gather one entry for each expert")
        if table not in facts.constants:
            raise UnprovenError("its weights are not stored")
        return table

    def _unclamped(self, ids: ir.Value) -> ir.Value:
        """Some releases of transformers keep the chosen ids among the experts, where they are."""
        if maker(ids, self._facts, "Clip"):
            inner, (lowest, highest) = self._without_limits(ids)
            is_idle = (lowest or 0) <= 0 and (
                highest is None or highest >= self._router.experts - 1
            )
            ids = inner if is_idle else ids
        return origin(ids, self._facts)

    def _tokens(self, layer: Layer) -> ir.Value:
        """Return the tokens, of which the layer reads each once for each of its choices."""
        facts, router = self._facts, self._router
        if router.chosen == 1 and not maker(layer.source, facts, "Expand", "Tile"):
            return layer.source
        node = maker(layer.source, facts, "Expand", "Tile")
        shapes = node and [facts.shape(each) for each in (operand(node), node.outputs[0])]
        if node is None or shapes != [(router.tokens, e, layer.inputs) for e in (1, router.chosen)]:
            raise UnprovenError("its experts do not read each token once for each choice")
        return operand(node)
