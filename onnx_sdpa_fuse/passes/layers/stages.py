"""The rules of `--layers`, in passes. Each sees what the ones before it have made."""

from onnx_sdpa_fuse.passes.layers import (
    activations,
    idle,
    norms,
    products,
    reductions,
    shapes,
    skip_norms,
)
from onnx_sdpa_fuse.passes.rules import merged_rules, rule_pass, sparing_ours

drop_idle_nodes = rule_pass(sparing_ours(idle.RULES))
fuse_idioms = rule_pass(
    merged_rules(
        norms.RULES, activations.WRITTEN_OUT, sparing_ours(products.RULES), reductions.RULES
    )
)
join_neighbours = rule_pass(merged_rules(skip_norms.RULES, activations.WITH_BIAS))
# This comes last: a computed shape often proves two sizes equal, and a folded one does not.
fold_shapes = rule_pass(shapes.RULES)
