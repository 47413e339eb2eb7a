"""A mixture as one MoE or QMoE node, for any router.

The node takes a Softmax of logits, and keeps the best. Given the logarithms of the original's
weights, it chooses the same experts in the same proportions. The weights' sum gives the size:

    logits = Log(Max(ScatterElements(zeros, choices, weights), floor))
    y = MoE(x, logits) * ReduceSum(weights)

That product also keeps a router's NaN, for which the CPU's kernel gives zeros.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.layers.experts.choices import are_distinct
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Coding, Mixture, Routing
from onnx_sdpa_fuse.passes.layers.experts.rows import maker, origin, spellings
from onnx_sdpa_fuse.passes.layers.experts.stacking import Stacker
from onnx_sdpa_fuse.passes.layers.experts.stored import INT8_INPUTS
from onnx_sdpa_fuse.symbolic.sizes import Shape

# The weight of the experts that were not chosen. Its logarithm fits every type of float.
_FLOOR = float(FLOAT.tiny)


def as_rows(
    builder: Builder, value: ir.Value, shape: Shape, dtype: ir.DataType, facts: Facts
) -> ir.Value:
    """Return the numbers of `value` in `shape` and `dtype`, with as few new nodes as can be."""
    fitting = [each for each in spellings(value, facts) if facts.dtype(each) == dtype]
    shaped = [each for each in fitting if facts.has_shape(each) and facts.shape(each) == shape]
    if shaped:
        return shaped[-1]
    typed = fitting[0] if fitting else builder.cast(value, dtype)
    return builder.reshape(typed, facts.shape(fitting[0] if fitting else value), shape)


def emit_mixture(builder: Builder, mixture: Mixture, dtype: ir.DataType, facts: Facts) -> ir.Value:
    """Return the result, with a row for each token."""
    routing = mixture.routing
    shape = routing.tokens, mixture.networks[0].width
    tokens = as_rows(builder, mixture.tokens, shape, dtype, facts)

    def narrowed(value: ir.Value) -> ir.Value:
        return value if dtype == FLOAT else builder.cast(value, dtype)

    if mixture.weighs_tokens:
        spread = as_rows(builder, routing.weights, (routing.tokens, routing.experts), FLOAT, facts)
        tokens = builder.op("Mul", tokens, narrowed(builder.sum(spread, 1)))
        ones = builder.filled((routing.tokens, routing.chosen), 1, FLOAT)
        logits = narrowed(_logits(builder, routing, ones, facts))
        return _node(builder, mixture, tokens, logits, dtype, facts)
    weights = as_rows(builder, routing.weights, (routing.tokens, routing.chosen), FLOAT, facts)
    logits = narrowed(_logits(builder, routing, weights, facts))
    mixed = _node(builder, mixture, tokens, logits, dtype, facts)
    result = builder.op("Mul", mixed, narrowed(builder.sum(weights, 1)))
    for value in mixture.added:
        result = builder.op("Add", as_rows(builder, value, shape, dtype, facts), result)
    return result


def _logits(builder: Builder, routing: Routing, weights: ir.Value, facts: Facts) -> ir.Value:
    shape = routing.tokens, routing.chosen
    choices = builder.reshape(routing.choices, facts.shape(routing.choices), shape)
    zeros = builder.filled((routing.tokens, routing.experts), 0, FLOAT)
    reduction = None if are_distinct(routing, facts) else "add"
    spread = builder.op("ScatterElements", zeros, choices, weights, axis=1, reduction=reduction)
    return builder.op("Log", builder.op("Max", spread, builder.constant(_FLOOR)))


def routing_of_node(node: ir.Node, facts: Facts) -> Routing | None:
    """Return what `emit_mixture` made the logits of `node` from."""
    logarithm = maker(operand(node, 1), facts, "Log")
    floor = maker(operand(logarithm), facts, "Max") if logarithm else None
    scatter = produced_by(origin(operand(floor), facts), "ScatterElements") if floor else None
    if scatter is None:
        return None
    zeros, choices, weights = operands(scatter)
    (tokens, experts), chosen = facts.shape(zeros), facts.shape(choices)[1]
    assert isinstance(experts, int) and isinstance(chosen, int)
    return Routing(origin(choices, facts), weights, tokens, chosen, experts)


def _node(
    builder: Builder,
    mixture: Mixture,
    tokens: ir.Value,
    logits: ir.Value,
    dtype: ir.DataType,
    facts: Facts,
) -> ir.Value:
    networks, experts = mixture.networks, mixture.routing.experts
    first = Stacker(builder, [each.first for each in networks], experts, facts)
    second = Stacker(builder, [[each.second] for each in networks], experts, facts)
    activation, coding = networks[0].activation, networks[0].second.stacks[0].coding
    settings = {
        "k": mixture.routing.chosen,
        "normalize_routing_weights": 1,
        "activation_type": activation.name,
        "swiglu_fusion": 1 if len(networks[0].first) == 2 else None,
        "activation_alpha": activation.slope,
        "activation_beta": activation.shift,
        "swiglu_limit": activation.limit,
    }
    if coding is None:
        stored = [e for each in (first, second) for e in (each.matrices(dtype), each.biases(dtype))]
        return builder.call(operators.MOE, tokens, logits, *stored, **settings)
    return builder.call(
        operators.QUANTISED_MOE,
        tokens,
        logits,
        *_quantised_inputs(first, second, coding, dtype),
        **settings,
        expert_weight_bits=coding.bits,
        block_size=coding.block,
        accuracy_level=INT8_INPUTS if coding.rounds_inputs else None,
        weights_prepacked=0,  # By default, CUDA would take the bytes for its own layout.
    )


def _quantised_inputs(
    first: Stacker, second: Stacker, coding: Coding, dtype: ir.DataType
) -> list[ir.Value | None]:
    inputs: list[ir.Value | None] = []
    for layer in (first, second):
        inputs += [layer.codes(coding), layer.scales(coding, dtype), layer.biases(dtype)]
    third_layer = [None] * 3
    return [*inputs, *third_layer, first.zero_points(coding), second.zero_points(coding)]
