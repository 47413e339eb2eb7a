"""The passes that put channels last. The first two leave Transposes, and the rest remove them."""

import onnx_ir as ir

from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.passes.layers import idle
from onnx_sdpa_fuse.passes.layers.images import convolutions, group_norms, transposes
from onnx_sdpa_fuse.passes.layers.images.sinking import sink_transposes
from onnx_sdpa_fuse.rewriting.rules import rule_pass

_ON_IMAGES = ("Conv", "InstanceNormalization", "GroupNormalization")


def has_images(model: ir.Model) -> bool:
    return any(kind(node) in _ON_IMAGES for node in model.graph.all_nodes())


PASSES = (
    rule_pass([*convolutions.RULES, *group_norms.WRITTEN_OUT]),
    sink_transposes,
    rule_pass([*transposes.RULES, idle.CAST_RULE]),
    rule_pass(transposes.SHAPE_RULES),
    rule_pass(group_norms.WITH_NEIGHBOURS),
)
