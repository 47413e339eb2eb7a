"""Experts that all read every token, and are then weighed, most of them by zero.

results = MatMul(activation(MatMul(Tile(x), first)), second)
y = ReduceSum(results * ScatterElements(zeros, choices, w))

Llama 4 weighs the tokens instead, before its experts read them.
"""

import math

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import operand, operands
from onnx_sdpa_fuse.passes.layers.experts.choices import routing_behind
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Layer, Mixture, Network, Routing
from onnx_sdpa_fuse.passes.layers.experts.networks import network_behind
from onnx_sdpa_fuse.passes.layers.experts.rows import count, either_way, maker, origin
from onnx_sdpa_fuse.passes.layers.experts.stored import stack_behind
from onnx_sdpa_fuse.passes.layers.experts.sums import makers_before_bias, weighted_sum
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View


def mixture_at(node: ir.Node, facts: Facts) -> Mixture | None:
    total = weighted_sum(node, _stacked_product, facts)
    results = total.results if total else operand(node)
    if (product := _stacked_product(results, facts)) is None:
        return None
    if total is None and not maker(operand(product), facts, "Mul"):  # Such as a sum over heads.
        return None
    rows = facts.shape(product.outputs[0])[:-1]
    network = network_behind(results, lambda value: _layer(value, rows, facts), facts)
    shape = (*rows, network.width)
    if reduced_axes(node, facts) != [0] or facts.shape(operand(node))[0] != shape[0]:
        raise UnprovenError("it does not sum over each token's experts")
    if total is None:
        return _with_weighed_tokens(network, shape, facts)
    if facts.shape(total.product) != facts.shape(results):
        raise UnprovenError("it does not weigh each expert's result as a whole")
    spread = _table_of_weights(total.weights, facts.shape(total.product), shape, facts)
    routing = _fitting(routing_behind(spread, facts), shape)
    return Mixture(_tokens(network.source, shape, shape, facts), routing, [network])


def _stacked_product(results: ir.Value, facts: Facts) -> ir.Node | None:
    for node in makers_before_bias(results, facts, "MatMul"):
        weights = operand(node, 1)
        if weights in facts.constants and facts.rank(weights) == facts.rank(node.outputs[0]) == 3:
            return node
    return None


def _layer(value: ir.Value, rows: Shape, facts: Facts) -> Layer:
    """`rows` are the experts and the tokens."""
    if (product := _stacked_product(value, facts)) is None:
        raise UnprovenError("its experts are no linear layers")
    source, weights = operands(product)
    stack, result = stack_behind(weights, 1, facts), origin(value, facts)
    shapes = {facts.shape(product.outputs[0]), facts.shape(result)}
    if shapes != {(*rows, stack.outputs)} or facts.shape(weights)[0] != rows[0]:
        raise UnprovenError("its layers do not keep a row for each expert and token")
    biases = []
    if total := maker(value, facts, "Add"):
        term, bias = sorted(operands(total), key=facts.constants.__contains__)
        is_stored = bias in facts.constants and facts.shape(bias) == (rows[0], 1, stack.outputs)
        if not is_stored or facts.shape(term) != facts.shape(result):
            raise UnprovenError("its experts have no stored bias for each output")
        biases.append(facts.view(bias).reshape((rows[0], stack.outputs, 1)))
    return Layer(source, result, [stack], biases, range(stack.outputs))


def _spread_over(value: ir.Value, broadcast: Shape, shape: Shape, facts: Facts) -> View:
    """Return `value` as a node of the shape `broadcast` reads it, by expert, token and channel."""
    return trace(value, facts).view.expand(broadcast).reshape(shape)


def _table_of_weights(weights: ir.Value, broadcast: Shape, shape: Shape, facts: Facts) -> ir.Value:
    """Return the table by token and expert whose entries `weights` holds for each channel."""
    experts, tokens, _ = shape
    view = _spread_over(weights, broadcast, shape, facts)
    wanted = View.of(None, (tokens, experts, 1)).transpose((1, 0, 2)).expand(shape)
    if view.factors != wanted.factors or not isinstance(view.base, ir.Value):
        raise UnprovenError("it has no weight for each token and expert")
    return view.base


def _tokens(source: ir.Value, broadcast: Shape, shape: Shape, facts: Facts) -> ir.Value:
    """Return the tokens, of which `source` gives each expert all."""
    view, wanted = _spread_over(source, broadcast, shape, facts), View.of(None, shape[1:])
    if view.factors != wanted.expand(shape).factors or not isinstance(view.base, ir.Value):
        raise UnprovenError("its experts do not all read the same tokens")
    return view.base


def _fitting(routing: Routing, shape: Shape) -> Routing:
    if (routing.experts, routing.tokens) != shape[:2]:
        raise UnprovenError("it has no weight for each token and expert")
    return routing


def _with_weighed_tokens(network: Network, shape: Shape, facts: Facts) -> Mixture | None:
    """An expert without biases gives zeros for a token that was weighed by zero."""
    if (product := maker(network.source, facts, "Mul")) is None:
        return None
    broadcast = facts.shape(product.outputs[0])
    if count(product.outputs[0], facts) != shape[0] * shape[1] * shape[2]:
        raise UnprovenError("its experts do not each weigh the tokens")
    (tokens, weights), _ = sorted(either_way(product), key=lambda e: facts.shape(e[0])[-1:] == (1,))
    spread = _table_of_weights(weights, broadcast, shape, facts)
    if sigmoid := maker(spread, facts, "Sigmoid"):
        routing = routing_behind(operand(sigmoid), facts, fill=-math.inf)
    else:
        routing = routing_behind(spread, facts)
    if routing.chosen != 1 or any(layer.biases for layer in network.layers):
        raise UnprovenError("it weighs its tokens for several experts, or for ones with biases")
    routing = _fitting(routing, shape)._replace(weights=spread)
    source = _tokens(tokens, broadcast, shape, facts)
    return Mixture(source, routing, [network], weighs_tokens=True)
