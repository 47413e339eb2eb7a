"""A linear layer on two wide tensors side by side, as the sum of a layer on each."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.facts.linear import is_linear_result, linear_behind
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import is_private, operands, produced_by
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View, base_value

_TITLE = "layer on each part"
# The sum costs less than the copy if the input is at least this many times as wide as the result.
_FEWEST_WIDTHS = 4


def _layer_on_concatenation(site: Site) -> Match | None:
    facts = site.facts
    if not is_linear_result(site.result, facts):
        return None
    layer = linear_behind(site.result, facts)
    both = base_value(layer.source)
    concat, (inputs, _) = produced_by(both, "Concat"), layer.weights.shape
    if concat is None or not is_private(both) or layer.source != facts.view(both):
        return None
    is_by_channel = facts.axis(concat) == facts.rank(both) - 1 and len(concat.inputs) == 2
    if not (is_by_channel and sizes.at_most(_FEWEST_WIDTHS * layer.width, inputs)):
        return None
    first, second = map(facts.view, operands(concat))
    middle = first.shape[-1]
    if not isinstance(middle, int) or layer.shape != facts.shape(site.result):
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        def on(part: View, start: int, bias: View | None) -> ir.Value:
            rows = builder.slice(builder.view(layer.weights), 0, start, start + part.shape[-1])
            weights = View.of(rows, (part.shape[-1], layer.width))
            return dataclasses.replace(layer, source=part, weights=weights, bias=bias).emit(builder)

        return [builder.op("Add", on(first, 0, layer.bias), on(second, middle, None))]

    return Match(_TITLE, "MatMul", [site.result], emit, [both, *layer.values])


RULES = [Rule("", ("MatMul", "Add"), _layer_on_concatenation)]
