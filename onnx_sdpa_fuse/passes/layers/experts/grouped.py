"""Experts that each take one run of the choices, sorted by expert. transformers exports these.

ids, order = TopK(choices, all of them, smallest first)
rows = Gather(x, order / chosen)
ends = CumSum(ScatterElements(zeros, ids, ones, add))
layer(rows) = Concat(MatMul(Gather(rows, Range(start, end)), weights) for each expert)
y = ReduceSum(ScatterND(any, order, layer(activation(layer(rows)))) * w)
"""

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.computed import Step, computed_tensor
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES
from onnx_sdpa_fuse.passes.layers.experts.choices import ranking_behind
from onnx_sdpa_fuse.passes.layers.experts.gathered import gathered_bias, takes_rows
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Layer, Mixture, Network, Routing
from onnx_sdpa_fuse.passes.layers.experts.networks import network_behind
from onnx_sdpa_fuse.passes.layers.experts.rows import (
    column_behind,
    count,
    either_way,
    is_filled_with,
    maker,
    origin,
    reduction_of,
    uncast,
)
from onnx_sdpa_fuse.passes.layers.experts.stored import layer_of_one_expert
from onnx_sdpa_fuse.passes.layers.experts.sums import makers_before_bias, weighted_sum
from onnx_sdpa_fuse.symbolic.views import base_value

_ELEMENTWISE = (operators.POINTWISE | operators.BROADCASTING) - operators.FUSED


def mixture_at(node: ir.Node, facts: Facts) -> Mixture | None:
    if (total := weighted_sum(node, _are_unsorted, facts)) is None:
        return None
    tokens, chosen, width = total.by_choice(facts)
    scatter = maker(total.results, facts, "ScatterND")
    assert scatter is not None
    target, order, results = operands(scatter)
    sorting = maker(order, facts, "TopK")
    assert sorting is not None
    experts = len(makers_before_bias(results, facts, "Concat")[0].inputs)
    routing = Routing(origin(operand(sorting), facts), total.weights, tokens, chosen, experts)
    groups = _Groups(sorting, routing, facts)
    is_by_row = facts.shape(order)[-1] == 1 and facts.shape(target)[1:] == (width,)
    if not (is_by_row and groups.is_order(order) and reduction_of(scatter) == "none"):
        raise UnprovenError("its results are not put back in the order of the choices")
    if not groups.has_a_row_for_each_choice(target, results):
        raise UnprovenError("its results are put among other rows")
    network = network_behind(results, groups.layer, facts)
    if network.width != width:
        raise UnprovenError("it does not weigh each expert's result as a whole")
    return Mixture(groups.tokens(network), routing, [network])


def _are_unsorted(results: ir.Value, facts: Facts) -> bool:
    node = maker(results, facts, "ScatterND")
    if node is None or not maker(operand(node, 1), facts, "TopK"):
        return False
    return bool(makers_before_bias(operand(node, 2), facts, "Concat"))


class _Groups:
    """The runs of equal experts among the sorted choices."""

    def __init__(self, sorting: ir.Node, routing: Routing, facts: Facts) -> None:
        self._routing, self._facts = routing, facts
        self._ids, self._order = sorting.outputs
        self._checked_ends: set[ir.Value] = set()
        rows = routing.tokens * routing.chosen
        is_rising = not attribute(sorting, "largest", 1) and attribute(sorting, "sorted", 1)
        is_whole = facts.shape(operand(sorting)) == (rows,) == (facts.size(operand(sorting, 1)),)
        if not (is_rising and is_whole):
            raise UnprovenError("it does not sort all its choices by expert")
        if not _are_among(routing.choices, routing.experts, facts):
            raise UnprovenError("a token may choose an expert that does not exist")

    def is_order(self, value: ir.Value) -> bool:
        return origin(value, self._facts) is self._order

    def has_a_row_for_each_choice(self, target: ir.Value, results: ir.Value) -> bool:
        """Shapes cannot show that the runs add up to all choices, which `layer` proves."""
        facts, routing = self._facts, self._routing
        rows = routing.tokens * routing.chosen, facts.shape(results)[0], count(self._order, facts)
        return facts.shape(target)[0] in rows and facts.rank(results) == 2

    def layer(self, value: ir.Value) -> Layer:
        facts, experts = self._facts, self._routing.experts
        joined, term = value, None
        for one, other in either_way(maker(value, facts, "Add")):
            if maker(one, facts, "Concat"):
                joined, term = one, other
        node = maker(joined, facts, "Concat")
        if node is None or facts.axis(node) != 0 or len(node.inputs) != experts:
            raise UnprovenError("its layers have no product for each expert")
        layers = [layer_of_one_expert(each, facts) for each in operands(node)]
        sources = {self._rows_read_by(layer, at) for at, layer in enumerate(layers)}
        first = layers[0]
        kinds = {(each.inputs, each.outputs, len(each.biases)) for each in layers}
        if len(sources) != 1 or len(kinds) != 1 or (term is not None and first.biases):
            raise UnprovenError("its experts differ in their inputs, widths or biases")
        outputs, biases = len(first.outputs), [each for layer in layers for each in layer.biases]
        for each in (*operands(node), joined, *([] if term is None else [term])):
            if facts.shape(each)[1:] != (outputs,):
                raise UnprovenError("its layers do not keep a row for each choice")
        if term is not None:
            biases.append(gathered_bias(term, self._ids, experts, outputs, facts))
        stacks = [each for layer in layers for each in layer.stacks]
        return Layer(sources.pop(), origin(value, facts), stacks, biases, first.outputs)

    def _rows_read_by(self, layer: Layer, expert: int) -> ir.Value:
        """Return the rows of all choices, of which `layer` must read just the run of `expert`."""
        facts = self._facts
        gather = maker(layer.source, facts, "Gather", "GatherND")
        run = maker(operand(gather, 1), facts, "Range") if gather else None
        if gather is None or run is None or not takes_rows(gather, facts):
            raise UnprovenError("its experts do not read runs of the sorted choices")
        start, end, step = operands(run)
        begins = self._is_end_of(expert - 1, start) if expert else facts.number(start) == 0
        is_own = begins and self._is_end_of(expert, end) and facts.number(step) == 1
        if not is_own or facts.shape(operand(gather))[1:] != (layer.inputs,):
            raise UnprovenError("an expert reads other rows than those that have chosen it")
        return origin(operand(gather), facts)

    def _is_end_of(self, expert: int, value: ir.Value) -> bool:
        column = column_behind(value, self._facts)
        if column is None or column.at != expert or column.table.shape != (self._routing.experts,):
            return False
        ends = base_value(column.table)
        if ends not in self._checked_ends and self._are_ends(ends):
            self._checked_ends.add(ends)
        return column.table.is_plain and ends in self._checked_ends

    def _are_ends(self, ends: ir.Value) -> bool:
        """Whether `ends` is the running sum of how often each expert was chosen."""
        facts, total = self._facts, maker(ends, self._facts, "CumSum")
        if total is None or attribute(total, "reverse") or attribute(total, "exclusive"):
            return False
        cast = maker(operand(total), facts, "Cast")  # A histogram counts in floats.
        counted = operand(cast) if cast and facts.dtype(cast.outputs[0]) in INDEX_TYPES else None
        counting = maker(counted or operand(total), facts, "ScatterElements")
        if counting is None or reduction_of(counting) != "add" or facts.rank(operand(total)) != 1:
            return False
        zeros, bins, ones = operands(counting)
        counts = is_filled_with(0, zeros, facts) and is_filled_with(1, ones, facts)
        return counts and _keeps_each_id(bins, self._ids, self._routing, facts)

    def tokens(self, network: Network) -> ir.Value:
        """Return the tokens, of which each sorted choice reads its own."""
        facts, routing = self._facts, self._routing
        gather = maker(network.source, facts, "Gather", "GatherND")
        if (
            gather is None
            or not (takes_rows(gather, facts) and self._is_token_of_order(operand(gather, 1)))
            or facts.shape(operand(gather)) != (routing.tokens, network.width)
        ):
            raise UnprovenError("its experts do not read each token once for each choice")
        return operand(gather)

    def _is_token_of_order(self, value: ir.Value) -> bool:
        """Whether `value` is `order // chosen`. Exporters correct that for negative numbers."""
        facts, chosen = self._facts, self._routing.chosen
        correction = maker(value, facts, "Sub")
        if correction and self._is_never_true(operand(correction, 1)):
            value = operand(correction)
        if division := maker(value, facts, "Div"):
            return self.is_order(operand(division)) and facts.number(operand(division, 1)) == chosen
        return chosen == 1 and self.is_order(value)

    def _is_never_true(self, value: ir.Value) -> bool:
        """Whether `value` holds only where the order is negative, and has the shape of that."""
        facts, node = self._facts, uncast(value).producer()
        if node is None or facts.shape(value) != facts.shape(self._order):
            return False
        if kind(node) == "And":
            return any(map(self._is_never_true, operands(node)))
        if kind(node) == "Equal":
            return facts.number(operand(node, 1)) == 1 and self._is_never_true(operand(node))
        is_of_order = kind(node) == "Less" and self.is_order(operand(node))
        return is_of_order and facts.number(operand(node, 1)) == 0


def _are_among(choices: ir.Value, experts: int, facts: Facts) -> bool:
    if joined := maker(choices, facts, "Concat"):
        return all(_are_among(each, experts, facts) for each in operands(joined))
    if best := maker(choices, facts, "ArgMax"):
        return facts.shape(operand(best))[facts.axis(best)] == experts
    return ranking_behind(choices, experts, facts) is not None


def _keeps_each_id(bins: ir.Value, ids: ir.Value, routing: Routing, facts: Facts) -> bool:
    """Whether a histogram's `bins` equal the `ids`. There are few ids, so all of them are tried."""
    steps: list[Step] = []
    stored: dict[str, ir.TensorProtocol] = {}
    value, every = bins, np.arange(routing.experts)
    while origin(value, facts) not in (ids, routing.choices):
        node, dtype = value.producer(), facts.dtype(value)
        if node is None or dtype is None or kind(node) not in _ELEMENTWISE:
            return False
        steps.insert(0, Step(ir.serde.serialize_node(node), str(value.name), dtype, every.shape))
        numbers = [each for each in operands(node) if _is_one_number(each, facts)]
        varying = [each for each in operands(node) if each not in numbers]
        if len(varying) != 1:
            return False
        stored |= {str(e.name): ir.tensor(facts.data(e).tolist(), facts.dtype(e)) for e in numbers}
        (value,) = varying
    stored[str(value.name)] = ir.tensor(every.tolist(), facts.dtype(value))
    if facts.rank(value) != 1:
        return False
    return not steps or np.array_equal(computed_tensor(steps, stored, facts.opset).numpy(), every)


def _is_one_number(value: ir.Value, facts: Facts) -> bool:
    return facts.number(value) is not None and facts.shape(value) in ((), (1,))
