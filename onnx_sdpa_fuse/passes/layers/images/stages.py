"""The passes that put channels last. The first two leave Transposes, and the rest remove them."""

import onnx_ir as ir

from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.passes.layers import idle
from onnx_sdpa_fuse.passes.layers.images import convolutions, group_norms, transposes
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import rule_pass

_ON_IMAGES = ("Conv", "InstanceNormalization", "GroupNormalization")


def has_images(model: ir.Model) -> bool:
    return any(kind(node) in _ON_IMAGES for node in model.graph.all_nodes())


def convolutions_and_norms(analyses: Analyses) -> Proposal:
    return rule_pass([*convolutions.RULES, group_norms.written_out()])(analyses)


cancel_transposes = rule_pass([*transposes.RULES, idle.CAST_RULE])
free_transposes = rule_pass(transposes.SHAPE_RULES)
join_group_norms = rule_pass(group_norms.WITH_NEIGHBOURS)
