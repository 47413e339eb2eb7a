"""Two layers whose results are added need only one bias, as with a ResNet's shortcut.

(a + first) + (b + second)   becomes   (a + (first + second)) + b
"""

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import operands
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site


def _two_biases(site: Site) -> Match | None:
    facts, summands = site.facts, operands(site.node)
    first, second = (bias_before(each, facts) for each in summands)
    if first is None or second is None or first.after is second.after:
        return None
    is_same_graph = first.after.graph is second.after.graph is site.node.graph
    if first.bias.shape != second.bias.shape or not is_same_graph:
        return None
    if facts.dtype(site.result) not in PRECISIONS:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        both = builder.op("Add", builder.view(first.bias), builder.view(second.bias))
        return [builder.op("Add", first.before, both), second.before]

    return Match("two biases as one", "Add", [first.after, second.after], emit)


RULE = Rule("", ("Add",), _two_biases).tidying()
