"""Experts whose weights are gathered for each token: a row for each choice of each token.

rows = Reshape(Expand(x))
y = ReduceSum(MatMul(Gather(second, choices), activation(MatMul(Gather(first, choices), rows))) * w)
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands
from onnx_sdpa_fuse.passes.layers.experts.choices import unclamped
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Layer, Mixture, Network, Routing
from onnx_sdpa_fuse.passes.layers.experts.networks import network_behind
from onnx_sdpa_fuse.passes.layers.experts.rows import count, maker, origin, paired
from onnx_sdpa_fuse.passes.layers.experts.stored import stack_behind, stack_of_quantised_gather
from onnx_sdpa_fuse.passes.layers.experts.sums import makers_before_bias, weighted_sum
from onnx_sdpa_fuse.symbolic.views import View

_GATHERS = ("Gather", "GatherND", operators.QUANTISED_GATHER)


def mixture_at(node: ir.Node, facts: Facts) -> Mixture | None:
    if (total := weighted_sum(node, _gather_behind, facts)) is None:
        return None
    tokens, chosen, width = total.by_choice(facts)
    gather = _gather_behind(total.results, facts)
    assert gather is not None
    experts = facts.shape(operand(gather))[0]
    if not isinstance(experts, int):
        raise UnprovenError("its weights have no fixed shape")
    choices = unclamped(operand(gather, 1), experts, facts)
    if count(choices, facts) != tokens * chosen:
        raise UnprovenError("it does not multiply each choice by its own matrix")
    routing = Routing(choices, total.weights, tokens, chosen, experts)
    network = network_behind(total.results, lambda value: _layer(value, routing, facts), facts)
    if network.width != width:
        raise UnprovenError("it does not weigh each expert's result as a whole")
    return Mixture(_tokens(network, routing, facts), routing, [network])


def _gather_behind(results: ir.Value, facts: Facts) -> ir.Node | None:
    """Return the node that gathers stored matrices for the layer that gives `results`."""
    for product in makers_before_bias(results, facts, "MatMul"):
        for node in (maker(each, facts, *_GATHERS) for each in operands(product)):
            if node and operand(node) in facts.constants and facts.rank(operand(node)) == 3:
                return node
    return None


def _layer(value: ir.Value, routing: Routing, facts: Facts) -> Layer:
    result, term = origin(value, facts), None
    if total := maker(value, facts, "Add"):
        value, term = sorted(paired(total, facts), key=lambda v: not maker(v, facts, "MatMul"))
    if (product := maker(value, facts, "MatMul")) is None:
        raise UnprovenError("its experts are no linear layers")
    is_transposed = maker(operand(product, 1), facts, *_GATHERS) is not None
    weights, source = operands(product)[:: -1 if is_transposed else 1]
    gather, inputs_axis = (
        _gather(weights, routing.choices, routing.experts, facts),
        2 - is_transposed,
    )
    if kind(gather) == operators.QUANTISED_GATHER:
        stack = stack_of_quantised_gather(gather, inputs_axis, facts)
    else:
        stack = stack_behind(operand(gather), inputs_axis, facts)
    rows = routing.tokens * routing.chosen
    if is_transposed:
        wanted = (rows, stack.inputs, stack.outputs), (rows, 1, stack.inputs)
    else:
        wanted = (rows, stack.outputs, stack.inputs), (rows, stack.inputs, 1)
    if (facts.shape(weights), facts.shape(source)) != wanted:
        raise UnprovenError("it does not multiply each choice by its own matrix")
    biases = []
    if term is not None:
        biases.append(gathered_bias(term, routing.choices, routing.experts, stack.outputs, facts))
    return Layer(source, result, [stack], biases, range(stack.outputs))


def gathered_bias(term: ir.Value, ids: ir.Value, experts: int, outputs: int, facts: Facts) -> View:
    """Return the biases of all experts, from which `term` has taken a row for each of `ids`."""
    node = _gather(term, ids, experts, facts)
    table = operand(node)
    is_stored = table in facts.constants and kind(node) != operators.QUANTISED_GATHER
    if not is_stored or facts.shape(table) != (experts, outputs):
        raise UnprovenError("its experts have no stored bias for each output")
    return facts.view(table).reshape((experts, outputs, 1))


def _gather(gathered: ir.Value, ids: ir.Value, experts: int, facts: Facts) -> ir.Node:
    """Return the node that takes from a table the entry of each of `ids`."""
    node = maker(gathered, facts, *_GATHERS)
    if node is None or unclamped(operand(node, 1), experts, facts) is not ids:
        raise UnprovenError("its weights are not those of the chosen experts")
    if not takes_rows(node, facts) or facts.shape(operand(node))[0] != experts:
        raise UnprovenError("it does not gather one entry for each expert")
    return node


def takes_rows(gather: ir.Node, facts: Facts) -> bool:
    """Whether each index of `gather` picks along the first axis."""
    if kind(gather) == "GatherND":
        return facts.shape(operand(gather, 1))[-1] == 1 and not attribute(gather, "batch_dims")
    axis = attribute(gather, "axis" if kind(gather) == "Gather" else "gather_axis", 0)
    return axis in (0, -facts.rank(operand(gather)))


def _tokens(network: Network, routing: Routing, facts: Facts) -> ir.Value:
    """Return the tokens, of which the experts read each once for each of its choices."""
    if routing.chosen == 1:
        return network.source
    node = maker(network.source, facts, "Expand", "Tile")
    wanted = [(routing.tokens, each, network.width) for each in (1, routing.chosen)]
    if node is None or [facts.shape(operand(node)), facts.shape(node.outputs[0])] != wanted:
        raise UnprovenError("its experts do not read each token once for each choice")
    return operand(node)
