"""A norm with the residual sum before it, and with the bias of that sum's linear layer."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.linear import vector_of
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    MICROSOFT,
    attribute,
    is_private,
    is_used,
    kind,
    operand,
    operands,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, HALF_TYPES
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.passes.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View

_RMS, _LAYER = (
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization",
    f"{MICROSOFT}.SkipLayerNormalization",
)


def _with_residual(site: Site) -> Match | None:
    facts, norm, total = site.facts, site.node, operand(site.node)
    addition, shape = produced_by(total, "Add"), facts.shape(total)
    operator = _LAYER if kind(norm) == "LayerNormalization" else _RMS
    is_plain = len(shape) > 1 and facts.axis(norm, -1) == len(shape) - 1
    is_plain = is_plain and not any(map(is_used, norm.outputs[1:])) and _has_one_type(norm, facts)
    if addition is None or addition.graph is not norm.graph or not is_plain:
        return None
    x, skip = sorted(operands(addition), key=lambda each: _precedence(each, shape, facts))
    # The operator broadcasts its second summand over the batch, and in no other way.
    is_shared = len(shape) == 3 and facts.shape(skip) == (1, *shape[1:])
    if facts.shape(x) != shape or not (facts.shape(skip) == shape or is_shared):
        return None
    backend = site.survey.backend
    gains = backend.has(operator) and not backend.drawbacks(operator, facts.dtype(total) or FLOAT)
    if not gains or not all(sizes.at_most(1, size) for size in shape):
        return None
    weights = [vector_of(each, shape[-1], facts) for each in operands(norm)[1:]]
    biased = bias_before(x, facts) if x is not skip else None

    def emit(builder: Builder) -> list[ir.Value]:
        affine = [*map(builder.view, weights), None][: 2 if operator == _LAYER else 1]
        bias = builder.view(biased.bias) if biased else None
        summands = (
            builder.view(_of_rank_3(View.of(each, facts.shape(each)))) for each in (x, skip)
        )
        results = builder.node(
            operator.rpartition(".")[2],
            *(*summands, *affine, bias),
            domain=MICROSOFT,
            outputs=1 if is_private(total) else (True, False, False, True),
            epsilon=attribute(norm, "epsilon", 1e-5),
        )
        flat = _of_rank_3(facts.view(x)).shape
        values = [builder.reshape(each, flat, shape) for each in results[::3]]
        return [*values, *([biased.before] if biased else [])]

    values = [site.result, *[total] * (not is_private(total)), *([biased.after] if biased else [])]
    return Match("norm with its residual", operator, values, emit, [total] * is_private(total))


def _has_one_type(norm: ir.Node, facts: Facts) -> bool:
    types = {facts.dtype(value) for value in (*operands(norm), norm.outputs[0])}
    return len(types) == 1 and types <= {FLOAT, *HALF_TYPES}


def _precedence(summand: ir.Value, shape: Shape, facts: Facts) -> tuple[bool, bool]:
    """The summand of the full shape comes first, and then the one with a bias."""
    return facts.shape(summand) != shape, bias_before(summand, facts) is None


def _of_rank_3(view: View) -> View:
    first, *middle, last = view.shape
    return view.reshape((first, sizes.product(middle), last))


RULES: dict[str, list[Rule]] = {name: [_with_residual] for name in traits.NORMS}
