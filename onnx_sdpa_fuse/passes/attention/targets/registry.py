"""Every target, by its operator."""

from onnx_sdpa_fuse.passes.attention.routes import Route
from onnx_sdpa_fuse.passes.attention.targets.attention import Attention
from onnx_sdpa_fuse.passes.attention.targets.base import Target
from onnx_sdpa_fuse.passes.attention.targets.gqa import GroupQueryAttention
from onnx_sdpa_fuse.passes.attention.targets.mha import MultiHeadAttention
from onnx_sdpa_fuse.passes.attention.targets.packed import PackedAttention

TARGETS = {
    each.operator: each
    for each in (PackedAttention(), MultiHeadAttention(), Attention(), GroupQueryAttention())
}


def target_of(route: Route) -> Target:
    return TARGETS[route.operator]
