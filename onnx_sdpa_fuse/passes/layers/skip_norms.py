"""A norm with the residual sum before it, and with the bias of that sum's linear layer."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import vector_of
from onnx_sdpa_fuse.facts.store import Facts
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
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View

_TITLE, _APART = "norm with its residual", "norm apart from its residual"
_RMS, _LAYER = (
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization",
    f"{MICROSOFT}.SkipLayerNormalization",
)


def _with_residual(site: Site) -> Match | None:
    facts, norm, total = site.facts, site.node, operand(site.node)
    addition = produced_by(total, "Add")
    operator = _LAYER if kind(norm) == "LayerNormalization" else _RMS
    if addition is None or addition.graph is not norm.graph:
        return None
    shape = facts.shape(total)
    x, skip = sorted(operands(addition), key=lambda each: _precedence(each, shape, facts))
    _check_fits_the_operator(norm, x, skip, facts)
    gain, *shift = (vector_of(each, shape[-1], facts) for each in operands(norm)[1:])
    biased = bias_before(x, facts) if x is not skip else None
    keeps_sum = not is_private(total)

    def emit(builder: Builder) -> list[ir.Value]:
        summands = [
            builder.view(_of_rank_3(View.of(each, facts.shape(each)))) for each in (x, skip)
        ]
        weights: list[ir.Value | None] = [builder.view(gain)]
        if operator == _LAYER:
            weights.append(builder.view(shift[0]) if shift else None)
        weights.append(builder.view(biased.bias) if biased else None)
        normed, *others = builder.results(
            operator,
            *summands,
            *weights,
            outputs=(True, False, False, True) if keeps_sum else 1,
            epsilon=attribute(norm, "epsilon", 1e-5),
        )
        flat = _of_rank_3(facts.view(x)).shape
        new = [builder.reshape(normed, flat, shape)]
        if keeps_sum:
            _mean, _inverse_deviation, summed = others
            new.append(builder.reshape(summed, flat, shape))
        if biased:
            new.append(biased.before)
        return new

    replaced = [site.result]
    if keeps_sum:
        replaced.append(total)
    if biased:
        replaced.append(biased.after)
    return Match(_TITLE, operator, replaced, emit, [] if keeps_sum else [total])


def _apart_from_its_sum(site: Site) -> Match | None:
    """Where the joined operator is slow, onnxruntime would still choose it as it loads the model.

    It does not look through a Reshape.
    """
    facts, total = site.facts, operand(site.node)
    is_slow = site.analyses.backend.drawback(_LAYER, facts.dtype(total) or FLOAT)
    if not (is_slow and produced_by(total, "Add") and is_private(total)):
        return None
    if not facts.has_shape(total) or facts.rank(total) != 3:
        return None

    def reshaped(builder: Builder) -> ir.Value:
        return builder.op("Reshape", total, builder.shape((0, 0, 0)))

    return Match(_APART, "Reshape", [], lambda builder: [], inputs={(site.node, 0): reshaped})


def _check_fits_the_operator(norm: ir.Node, x: ir.Value, skip: ir.Value, facts: Facts) -> None:
    shape = facts.shape(operand(norm))
    if len(shape) < 2 or facts.axis(norm, -1) != len(shape) - 1:
        raise UnprovenError("it does not normalise just the last of several axes")
    if any(map(is_used, norm.outputs[1:])) or not _has_one_type(norm, facts):
        raise UnprovenError("its statistics are read, or its inputs differ in type")
    # The operator broadcasts its second summand over the batch, and in no other way.
    is_shared = len(shape) == 3 and facts.shape(skip) == (1, *shape[1:])
    if facts.shape(x) != shape or not (facts.shape(skip) == shape or is_shared):
        raise UnprovenError("its summands are not proven to have one shape")
    if not all(sizes.at_most(1, size) for size in shape):
        raise UnprovenError("its input may be empty")


def _has_one_type(norm: ir.Node, facts: Facts) -> bool:
    types = {facts.dtype(value) for value in (*operands(norm), norm.outputs[0])}
    return len(types) == 1 and types <= PRECISIONS.keys()


def _precedence(summand: ir.Value, shape: Shape, facts: Facts) -> tuple[bool, bool]:
    """The summand of the full shape comes first, and then the one with a bias."""
    return facts.shape(summand) != shape, bias_before(summand, facts) is None


def _of_rank_3(view: View) -> View:
    first, *middle, last = view.shape
    return view.reshape((first, sizes.product(middle), last))


RULES = [
    Rule(_TITLE, operators.NORMS, _with_residual, emits=operators.SKIP_NORMS),
    Rule(_APART, ("LayerNormalization",), _apart_from_its_sum).tidying(),
]
