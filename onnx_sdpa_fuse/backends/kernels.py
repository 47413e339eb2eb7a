"""The limits of onnxruntime's attention kernels."""

from typing import Literal, NamedTuple, TypeAlias

from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

KernelName: TypeAlias = Literal["cudnn", "flash", "tensorrt", "memory-efficient", "math"]

# The precisions in which MultiHeadAttention has flash attention and TensorRT's kernels.
MULTI_HEAD_FLASH = frozenset({HALF})
# Fast kernels load head sizes, and the rows of a bias, in groups of this many elements.
ALIGNMENT = 8
# The standard Attention runs memory-efficient with a bias on multiples of this many keys.
KEY_ALIGNMENT = 4
LARGEST_FLASH_HEAD = 256
LARGEST_EFFICIENT_HEAD = 1024
MOST_HEADS = 1024
# Kernels put the batch on an axis of their grid, and some the keys, if there are many channels.
LARGEST_GRID = 65535
MOST_CHANNELS_OFF_THE_GRID = 4096
# Up to this many keys, a T4 runs MultiHeadAttention on a kernel that ignores its scale.
LONGEST_WITHOUT_SCALE = 128
# The head sizes of onnxruntime's TensorRT kernels, up to a length and above it.
LONGEST_SHORT_TENSORRT = 384
SHORT_TENSORRT_HEADS = (32, 64)
LONG_TENSORRT_HEADS = (16, 32, 40, 64, 80, 128, 160, 256)
# Below this length, MultiHeadAttention runs only float16 on the memory-efficient kernel.
SHORTEST_EFFICIENT = 256
# For packed inputs, onnxruntime takes flash attention only from this length.
SHORTEST_PACKED_FLASH = 513
# The head sizes and the groups of GroupQueryAttention's own kernel for a step on a shared cache.
STEP_KERNEL_HEADS, STEP_KERNEL_GROUPS = (64, 128, 256), (1, 2, 4, 8, 16, 32)
# Up to this capacity, a decoder without a mask steps faster on the kernel that counts tokens.
LARGEST_COUNTED_CACHE = 512
# On the CPU, MultiHeadAttention works on a block without a mask in tiles. That gains up to the
# first of these head sizes, and loses to the written-out form above the second.
FASTEST_TILED_HEAD, LARGEST_TILED_HEAD = 64, 256
LONGEST_UNTILED = 512  # Up to this many queries, tiles gain nothing.
# GroupNorm sums the positions of an image in fewer parts than this, all of one length.
GROUP_NORM_PARTS = 1024


class Kernel(NamedTuple):
    """The kernels to expect on each generation of GPU, and what limits them."""

    hopper: KernelName  # And later, with cuDNN.
    ampere: KernelName  # Also Ada, and Hopper without cuDNN.
    turing: KernelName
    limit: str = ""

    @staticmethod
    def of(hopper: KernelName, ampere: KernelName, limit: str = "") -> "Kernel":
        """Turing has no flash attention."""
        return Kernel(hopper, ampere, "memory-efficient" if ampere == "flash" else ampere, limit)


def is_aligned(size: Size) -> bool:
    return sizes.is_multiple(size, ALIGNMENT)


def exceeds_the_grid(size: Size) -> bool:
    """Whether `size` is sure to be above what one axis of a kernel's grid holds."""
    return sizes.at_most(LARGEST_GRID + 1, size)
