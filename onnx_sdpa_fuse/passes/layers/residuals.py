"""Biases that an operator of GPUs alone can add on their way."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import operands
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape

# BiasAdd gives each token one block of threads, which narrow tokens would leave idle.
_NARROWEST_SUM = 256


def _of_rank_3(shape: Shape) -> Shape:
    return shape[0], sizes.product(shape[1:-1]), shape[-1]


def _residual_with_bias(site: Site) -> Match | None:
    facts, shape = site.facts, site.facts.shape(site.result)
    if len(shape) < 3:
        return None
    x, skip = sorted(operands(site.node), key=lambda each: bias_before(each, facts) is None)
    biased, width = bias_before(x, facts), shape[-1]
    if biased is None or x is skip or {facts.shape(x), facts.shape(skip)} != {shape}:
        return None
    if not isinstance(width, int) or width < _NARROWEST_SUM:
        return None
    if not all(sizes.at_most(1, size) for size in shape):
        raise UnprovenError("its input may be empty")

    def emit(builder: Builder) -> list[ir.Value]:
        first, second = (builder.reshape(each, shape, _of_rank_3(shape)) for each in (x, skip))
        total = builder.call(operators.BIAS_ADD, first, builder.view(biased.bias), second)
        return [builder.reshape(total, _of_rank_3(shape), shape), biased.before]

    return Match("residual with its bias", operators.BIAS_ADD, [site.result, biased.after], emit)


RULES = [Rule("residual with its bias", ("Add",), _residual_with_bias, emits=(operators.BIAS_ADD,))]
