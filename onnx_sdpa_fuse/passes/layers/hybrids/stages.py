"""The passes for layers with a state."""

from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.operators import DELTA_NET
from onnx_sdpa_fuse.passes.layers.hybrids import convolutions, gated_norms, projections
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.rules import rule_pass

# These come before the passes that fuse norms and activations by themselves.
fuse_short_convolutions = rule_pass(convolutions.RULES)
fuse_gated_norms = rule_pass([gated_norms.RULE])
# This sees the final types, as layers of two types cannot be joined.
join_gates = rule_pass([projections.RULE])


def has_delta_rules(analyses: Analyses) -> bool:
    return any(kind(node) == DELTA_NET for node in analyses.nodes)
