"""The weighted sum of each token's experts becomes a MoE node, which reads each matrix once."""

import math

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import operand, operands
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.layers.experts.gathered import (
    Experts,
    Layer,
    experts_of,
    is_gathered_layer,
)
from onnx_sdpa_fuse.passes.layers.experts.routers import Router, router_of
from onnx_sdpa_fuse.passes.layers.experts.rows import maker, origin, spellings
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes

# CUDA's kernels load rows in groups of this many elements, and at least two groups.
_ALIGNMENT = 8


def _mixture(site: Site) -> Match | None:
    facts = site.facts
    if (product := maker(operand(site.node), facts, "Mul")) is None:
        return None
    results, weights = sorted(operands(product), key=lambda e: not is_gathered_layer(e, facts))
    if not is_gathered_layer(results, facts):
        return None
    router = router_of(weights, facts)
    experts = experts_of(results, router, facts)
    width, summed = experts.gate.inputs, facts.shape(operand(site.node))
    *rows, last = facts.shape(results)
    if (last, facts.shape(weights)) != (width, (*rows, 1)):
        raise UnprovenError("it does not weigh each expert's result as a whole")
    is_by_token = (
        summed[-2:] == (router.chosen, width) and sizes.product(summed[:-2]) == router.tokens
    )
    if not is_by_token or reduced_axes(site.node, facts) != [len(summed) - 2]:
        raise UnprovenError("it does not sum over each token's experts")
    _check_device(site, experts)
    # Where the range of one layer calls for float32, the whole node has that.
    types = {facts.dtype(each.result) for each in (experts.gate, experts.up, experts.down)}
    types.add(facts.dtype(origin(experts.down.source, facts)))
    dtype = (types.pop() if len(types) == 1 else None) or FLOAT
    chooses = PRECISIONS.get(dtype) in site.analyses.backend.device.breaks_ties_as_top_k

    def emit(builder: Builder) -> list[ir.Value]:
        mixed = _emit(builder, router, experts, dtype, facts, chooses=chooses)
        shaped = builder.reshape(mixed, (router.tokens, width), facts.shape(site.result))
        wanted = facts.dtype(site.result) or dtype
        return [shaped if wanted == dtype else builder.cast(shaped, wanted)]

    return Match("mixture of experts", operators.MOE, [site.result], emit, dtype=dtype)


def _check_device(site: Site, experts: Experts) -> None:
    device = site.analyses.backend.device
    if (newer := device.needs_newer.get(operators.MOE)) and not site.analyses.options.fast:
        raise UnprovenError(f"its operator needs {newer}, which only --fast may assume")
    widths = experts.gate.inputs, experts.down.inputs
    if device.chooses_kernels and any(e % _ALIGNMENT or e < 2 * _ALIGNMENT for e in widths):
        raise UnprovenError(f"its widths are no multiples of {_ALIGNMENT} from {2 * _ALIGNMENT} on")


def _emit(
    builder: Builder,
    router: Router,
    experts: Experts,
    dtype: ir.DataType,
    facts: Facts,
    *,
    chooses: bool,
) -> ir.Value:
    """Unless the node `chooses` itself, it sees only the logits that the original has chosen."""

    def typed(value: ir.Value) -> ir.Value:
        return value if facts.dtype(value) == dtype else builder.cast(value, dtype)

    def rows(value: ir.Value, width: int) -> ir.Value:
        fitting = (each for each in spellings(value, facts) if facts.dtype(each) == dtype)
        value = [value, *fitting][-1]
        return builder.reshape(typed(value), facts.shape(value), (router.tokens, width))

    def outputs_of(table: ir.Value, layer: Layer) -> ir.Value:
        kept = layer.outputs
        if len(kept) == facts.shape(layer.weights)[2 if layer.is_transposed else 1]:
            return table
        bounds = (kept.start, kept.stop, 1, kept.step)
        return builder.op("Slice", table, *(builder.shape((each,)) for each in bounds))

    def matrices(layer: Layer) -> ir.Value:
        table = typed(layer.weights)
        table = builder.op("Transpose", table, perm=(0, 2, 1)) if layer.is_transposed else table
        return outputs_of(table, layer)

    def biases(layer: Layer) -> ir.Value:
        if layer.bias is None:
            return builder.filled((router.experts, len(layer.outputs)), 0, dtype)
        return outputs_of(typed(layer.bias), layer)

    def in_turns(parts: list[ir.Value], *rest: int) -> ir.Value:
        """The operator wants a row of the gate, then one of the other factor, and so on."""
        apart = builder.shape((router.experts, experts.down.inputs, 1, *rest))
        joined = builder.op("Concat", *(builder.op("Reshape", e, apart) for e in parts), axis=2)
        return builder.op("Reshape", joined, builder.shape((router.experts, -1, *rest)))

    first = experts.gate, experts.up
    has_bias = any(each.bias is not None for each in first)
    logits = rows(router.logits, router.experts)
    if not chooses:
        shape = router.tokens, router.chosen
        choices = builder.reshape(router.choices, facts.shape(router.choices), shape)
        hidden = builder.filled((router.tokens, router.experts), -math.inf, dtype)
        best = builder.op("GatherElements", logits, choices, axis=1)
        logits = builder.op("ScatterElements", hidden, choices, best, axis=1)
    mixed = builder.call(
        operators.MOE,
        rows(experts.tokens, experts.gate.inputs),
        logits,
        in_turns([matrices(each) for each in first], experts.gate.inputs),
        in_turns([biases(each) for each in first]) if has_bias else None,
        matrices(experts.down),
        None if experts.down.bias is None else biases(experts.down),
        k=router.chosen,
        normalize_routing_weights=int(router.normalises or not chooses),
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=float(experts.slope),
        activation_beta=float(experts.shift),
        swiglu_limit=experts.limit and float(experts.limit),
    )
    if chooses or router.normalises:
        return mixed
    return builder.op("Mul", mixed, builder.sum(rows(router.weights, router.chosen), 1))


RULES = [Rule("mixture of experts", ("ReduceSum",), _mixture, emits=(operators.MOE,))]
