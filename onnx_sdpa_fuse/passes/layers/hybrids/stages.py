"""The passes for layers with a state. They come before those that fuse norms and activations."""

from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.operators import DELTA_NET
from onnx_sdpa_fuse.passes.layers.hybrids import convolutions, gated_norms
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.rules import rule_pass

fuse_short_convolutions = rule_pass(convolutions.RULES)
fuse_gated_norms = rule_pass([gated_norms.RULE])


def has_delta_rules(analyses: Analyses) -> bool:
    return any(kind(node) == DELTA_NET for node in analyses.nodes)
