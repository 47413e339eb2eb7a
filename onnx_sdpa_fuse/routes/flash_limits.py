"""The blocks that stay written out on a device whose attention has just one flash kernel."""

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.backends.kernels import LARGEST_FLASH_HEAD
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.symbolic import sizes

# Each thread takes one query through all the keys. With so many keys for so few threads, two
# products are faster, if they can load the keys in fours. Measured on an H100.
_MANY_KEYS, _FEW_QUERIES, _VECTOR = 1024, 12288, 4
_SCORE_BYTES = 4  # In any precision, so that a conversion to float16 does not change the answer.


def check_flash_gains(block: Block, device: Device) -> None:
    if device.flash_head_multiple is None:
        return
    if not all(sizes.at_most(e, LARGEST_FLASH_HEAD) for e in (block.head_size, block.value_size)):
        needs = f"heads of at most {LARGEST_FLASH_HEAD} channels"
        raise Refusal(block.node, f"Flash attention on {device.title} needs {needs}.")
    if _idles(block, device):
        reason = f"On {device.title}, flash attention is slower on so many keys for so few queries."
        raise Refusal(block.node, reason)


def _idles(block: Block, device: Device) -> bool:
    """Only a block that is written out, and right that way, can stay."""
    queries, limit = sizes.product(block.shape[:3]), device.largest_binding
    fits = limit is None or sizes.at_most(queries * block.keys * _SCORE_BYTES, limit)
    is_square = block.queries == block.keys and block.mask.band == Band()
    is_long = sizes.at_most(_MANY_KEYS, block.keys) and sizes.is_multiple(block.keys, _VECTOR)
    is_few = sizes.at_most(queries, _FEW_QUERIES)
    return bool(block.path) and fits and is_square and is_long and is_few
