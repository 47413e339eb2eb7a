"""One product for the decay, the beta and the output gate of a delta rule that decodes.

A step is bound by its launches, and the first two have just one column for each head.
"""

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import any_linear_behind, can_be_joined, is_linear_result, joined
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    data_results,
    input_with_role,
    inputs_with_role,
    operand,
    producers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators import DELTA_NET, GATED_RMS_NORM, RESHAPES
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes

_TITLE = "joined layers"
_ALIGNMENT = 8  # Columns. A product of another width runs on slower kernels.


def _joined_gates(site: Site) -> Match | None:
    facts = site.facts
    laid_out = walk([site.result], lambda each: data_results(each, RESHAPES))
    norms = producers(e for each in laid_out for e in data_results(each, [GATED_RMS_NORM]))
    if len(norms) != 1 or input_with_role(site.node, "past_state") is None:
        return None
    gates = [operand(norms[0], 2), *inputs_with_role(site.node, "decay", "beta")]
    values = [trace(each, facts).passed[0] for each in gates]
    are_layers = all(e.graph is site.node.graph and is_linear_result(e, facts) for e in values)
    if not are_layers or len(set(values)) < len(values):
        return None
    layers = [any_linear_behind(each, facts) for each in values]
    widths = [each.width for each in layers]
    if len({each.source for each in layers}) > 1 or not sizes.is_multiple(sum(widths), _ALIGNMENT):
        return None
    if not can_be_joined(layers):
        raise UnprovenError("its layers are not quantised alike")
    encoding = layers[0].encoding
    if encoding and site.analyses.backend.on_the_host.objection(encoding.operator):
        raise UnprovenError(f"{site.analyses.backend.name} lacks {encoding.operator}")

    def emit(builder: Builder) -> list[ir.Value]:
        whole = joined(builder, layers, facts.dtype(values[0]) or FLOAT)
        parts = zip(builder.split(whole.emit(builder), -1, widths), layers, values, strict=True)
        return [builder.reshape(part, layer.shape, facts.shape(old)) for part, layer, old in parts]

    return Match(_TITLE, "MatMul", values, emit, values)


RULE = Rule(_TITLE, (DELTA_NET,), _joined_gates)
