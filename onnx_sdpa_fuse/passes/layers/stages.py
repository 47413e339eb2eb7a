"""The rules of `--layers`, in passes. Each pass sees what the ones before it have made."""

from onnx_sdpa_fuse.passes.layers import (
    activations,
    concatenations,
    gates,
    head_norms,
    idle,
    modulation,
    norm_biases,
    norms,
    products,
    reductions,
    residuals,
    scales,
    shapes,
    skip_norms,
)
from onnx_sdpa_fuse.passes.layers.experts import routers
from onnx_sdpa_fuse.passes.layers.experts import rule as experts
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import rule_pass


def fuse_idioms(analyses: Analyses) -> Proposal:
    """Turn several plain nodes into one. This runs before a conversion to float16."""
    rules = [
        *norms.rules(),
        *activations.WRITTEN_OUT,
        *(rule.sparing_fences() for rule in products.RULES),
        *reductions.RULES,
        *scales.RULES,
    ]
    return rule_pass(rules)(analyses)


def before_float16(analyses: Analyses) -> Proposal:
    """Remove what must go before any conversion, with or without `--layers`.

    That is idle Casts, Transposes between layers, and a written-out LayerNorm, which onnxruntime
    would fuse to a node of mixed types.
    """
    rules = [norms.layer_norm_rule(), idle.CAST_RULE, products.TRANSPOSED_RULE]
    return rule_pass(rules, only_prepares=True)(analyses)


# First, so that no later rule has to see through such nodes.
drop_idle_nodes = rule_pass([rule.sparing_fences().tidying() for rule in idle.RULES])
# This sees the norms that `fuse_idioms` has made.
move_head_norms = rule_pass([head_norms.RULE], only_prepares=True)
# This sees the norms and linear layers that `fuse_idioms` has made.
rearrange_weights = rule_pass([*norm_biases.RULES, *concatenations.RULES])
# A conversion would otherwise measure experts as exported, with a copy of weights for each token.
fuse_experts_early = rule_pass(experts.BEFORE_CONVERSION)
# These two see the final types.
fuse_experts = experts.fuse_experts
fuse_routers = rule_pass([routers.RULE])
# Rules that join those new nodes with their neighbours. They see the final types.
join_neighbours = rule_pass([*modulation.RULES, *skip_norms.RULES, *activations.WITH_BIAS])
# Biases that no other node has taken, and gates.
join_biases_and_gates = rule_pass([*residuals.RULES, *gates.RULES])
# This comes last: a computed shape often proves two sizes equal, and a folded one does not.
fold_shapes = rule_pass([rule.tidying() for rule in shapes.RULES])
