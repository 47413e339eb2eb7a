"""The one record of what depends on the runtime, its release and the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.backends.float16_kernels import FLOAT16_KERNELS
from onnx_sdpa_fuse.backends.kernels import SHORTEST_EFFICIENT
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.tensors import HALF_TYPES
from onnx_sdpa_fuse.graph.traits import (
    GROUP_QUERY,
    MULTI_HEAD,
    PROJECTING_ATTENTION,
    STANDARD_ATTENTION,
)
from onnx_sdpa_fuse.options import Options

_HALF, _SINGLE = True, False
_ALWAYS_ON_CUDA = (
    traits.RESHAPES
    | traits.NORMS
    | traits.SKIP_NORMS
    | traits.ATTENTIONS
    | {"Shape", "Cast", "Identity", "Transpose", "Concat", "Gather", "Slice", "Split", "Expand"}
    | {"Add", "Sub", "Mul", "Div", "MatMul", "Gemm", traits.ROTARY}
)
# onnxruntime 1.32 has no kernel for these from opset 22 on.
KERNELS_LOST = {
    **dict.fromkeys(("MaxPool", "InstanceNormalization", "Dropout", "Elu", "Selu"), "CUDA"),
    **dict.fromkeys(("ThresholdedRelu", "EyeLike"), "CUDA"),
    **dict.fromkeys(traits.RANDOM, "CPU"),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool", "GlobalLpPool"), "CPU"),
}


@dataclass(frozen=True)
class Backend:
    # Attention operators, fastest first.
    operators: tuple[str, ...]
    # Whether shapes decide between kernels of very different speed, as in `kernels.py`.
    picks_kernels: bool
    # Whether tensors lie on a device, so that an `If` on their values waits for it.
    has_own_memory: bool
    # Whether an operator with a drawback is still better than no fusion.
    always_gains: bool
    # By operator and whether it runs in 16 bits: why it cannot serve, and why it is slow.
    missing: Mapping[tuple[str, bool], str]
    slow: Mapping[tuple[str, bool], str]
    float16_advice: tuple[str, ...] = ()
    name: str = "onnxruntime"
    has_contrib_operators: bool = True
    newest_opset: int = 24
    # From the next opset on, onnxruntime silently writes the standard Attention out again.
    newest_attention_opset: int = 24

    def has(self, operator: str) -> bool:
        return self.has_contrib_operators or "." not in operator

    def has_float16_kernel(self, operator: str) -> bool:
        return operator in FLOAT16_KERNELS

    def keeps_on_the_device(self, node: ir.Node) -> bool:
        """Whether `node` is sure to have a CUDA kernel, so that its inputs need no fence."""
        if kind(node) == GROUP_QUERY:
            return node.outputs[0].dtype in HALF_TYPES
        return kind(node) in _ALWAYS_ON_CUDA

    def objections(self, operator: str, dtype: ir.DataType) -> list[str]:
        found = self.missing.get((operator, dtype in HALF_TYPES))
        return [found] if found else []

    def drawbacks(self, operator: str, dtype: ir.DataType) -> list[str]:
        found = self.slow.get((operator, dtype in HALF_TYPES))
        return [found] if found else []

    def kernel_lost(self, op_type: str, current: int, wanted: int) -> str | None:
        """The device on which `op_type` loses its kernel between two opsets."""
        return KERNELS_LOST.get(op_type) if current < 22 <= wanted else None

    def breaks_signed_int8(self, current: int, wanted: int) -> bool:
        """From opset 21 on, moving a Transpose past a signed DequantizeLinear spoils the model."""
        return current < 21 <= wanted


_CUDA = Backend(
    operators=(PROJECTING_ATTENTION, MULTI_HEAD, STANDARD_ATTENTION, GROUP_QUERY),
    picks_kernels=True,
    has_own_memory=True,
    always_gains=True,
    missing={(GROUP_QUERY, _SINGLE): "it has no float32 kernel on CUDA"},
    slow={(MULTI_HEAD, _SINGLE): f"in float32 it runs unfused below {SHORTEST_EFFICIENT} tokens"},
)
_CPU = Backend(
    operators=(STANDARD_ATTENTION, GROUP_QUERY, MULTI_HEAD, PROJECTING_ATTENTION),
    picks_kernels=False,
    has_own_memory=False,
    always_gains=False,
    missing=dict.fromkeys(
        ((PROJECTING_ATTENTION, _HALF), (PROJECTING_ATTENTION, _SINGLE)),
        "packing is measured to pay only on CUDA",
    ),
    slow={
        (STANDARD_ATTENTION, _HALF): "on the CPU, its 16-bit kernel is slower than no fusion",
        (GROUP_QUERY, _SINGLE): "on the CPU, its float32 kernel is slower on short lengths",
    },
    float16_advice=("On the CPU, float16 halves the file, but most layers run slower in it.",),
)


def backend_for(options: Options) -> Backend:
    return {"cuda": _CUDA, "cpu": _CPU}[options.device]
