"""Every target, by its operator."""

from onnx_sdpa_fuse.routes.plan import Route
from onnx_sdpa_fuse.routes.targets.attention import Attention
from onnx_sdpa_fuse.routes.targets.base import Target
from onnx_sdpa_fuse.routes.targets.gqa import GroupQueryAttention
from onnx_sdpa_fuse.routes.targets.mha import MultiHeadAttention
from onnx_sdpa_fuse.routes.targets.projecting import ProjectingAttention
from onnx_sdpa_fuse.routes.targets.written_out import WrittenOut

_FUSED = ProjectingAttention(), MultiHeadAttention(), Attention(), GroupQueryAttention()
TARGETS = {each.operator: each for each in (*_FUSED, WrittenOut())}


def target_of(route: Route) -> Target:
    return TARGETS[route.operator]
