"""The limits of onnxruntime's CUDA attention kernels."""

from typing import Literal, NamedTuple, TypeAlias

from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

KernelName: TypeAlias = Literal["cudnn", "flash", "memory-efficient", "math"]

# Fast kernels load head sizes, and the rows of a bias, in groups of this many elements.
ALIGNMENT = 8
# The standard Attention runs memory-efficient with a bias on multiples of this many keys.
KEY_ALIGNMENT = 4
LARGEST_FLASH_HEAD = 256
LARGEST_EFFICIENT_HEAD = 1024
# Below this length, MultiHeadAttention runs only float16 on the memory-efficient kernel.
SHORTEST_EFFICIENT = 256
# For packed inputs, onnxruntime takes flash attention only from this length.
SHORTEST_PACKED_FLASH = 513


class Kernel(NamedTuple):
    """The kernels to expect with cuDNN (Hopper) and without, and what limits them."""

    hopper: KernelName
    older: KernelName
    limit: str = ""


def is_aligned(size: Size) -> bool:
    return sizes.is_multiple(size, ALIGNMENT)
