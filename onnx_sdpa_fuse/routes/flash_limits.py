"""The blocks for which a device's one flash kernel is too slow, or too inexact."""

import dataclasses

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.backends.kernels import LARGEST_FLASH_HEAD
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.precisions import Precision
from onnx_sdpa_fuse.routes.plan import AtMost, Context, MaskForm, Route
from onnx_sdpa_fuse.routes.targets.written_out import WrittenOut
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

# Each thread takes one query through all the keys. With so many keys for so few threads, two
# products are faster, if they can load the keys in fours. Measured on an H100.
_MANY_KEYS, _FEW_QUERIES, _VECTOR = 1024, 12288, 4
_SCORE_BYTES = 4  # In any precision, so that a conversion to float16 does not change the answer.

TOO_MANY_KEYS = "attention has more keys than the device sums well in 16 bits"


def keys_fit(block: Block, precision: Precision, device: Device) -> AtMost | None:
    """Return the condition under which a running sum in `precision` holds; None if it always does.

    The kernel for fewer queries sums short runs of keys, and so takes any number.
    """
    limit, many = device.most_narrow_keys, device.provider.fragile_queries
    if limit is None or many is None or precision not in device.sums_narrowly:
        return None
    if sizes.at_most(block.keys, limit) or sizes.at_most(block.queries, many - 1):
        return None
    has_many = sizes.derive("min", sizes.derive("floor", block.queries, many), 1)
    meaning = f"{many} queries or more attend to at most {limit:,} keys"
    return AtMost(block.keys * has_many, limit, meaning)


def has_too_many_keys(block: Block, precision: Precision, device: Device) -> bool:
    """Whether that is so in every run."""
    fits = keys_fit(block, precision, device)
    return fits is not None and fits.never_holds


def check_flash_gains(block: Block, device: Device) -> None:
    if device.flash_head_multiple is None:
        return
    if not all(sizes.at_most(e, LARGEST_FLASH_HEAD) for e in (block.head_size, block.value_size)):
        needs = f"heads of at most {LARGEST_FLASH_HEAD} channels"
        raise Refusal(block.node, f"Flash attention on {device.title} needs {needs}.")
    if _idles(block, block.batch, device):
        reason = f"On {device.title}, flash attention is slower on so many keys for so few queries."
        raise Refusal(block.node, reason)


def with_one_row_written_out(block: Block, context: Context, routes: list[Route]) -> list[Route]:
    """Where the batch is open, a guard keeps a single row off the flash kernel that it idles."""
    target, device = WrittenOut(), context.device
    is_idle = device.flash_head_multiple and context.guards and _idles(block, 1, device)
    if not is_idle or len(routes) > 1 or target.objections(block, MaskForm(), context):
        return routes
    several = AtMost(2, block.batch, "the batch has several rows")
    form = dataclasses.replace(routes[0].form, conditions=(several,))
    plain = Route(target.operator, MaskForm(), target.changes(block, MaskForm(), context))
    return [dataclasses.replace(routes[0], form=form), plain]


def _idles(block: Block, batch: Size, device: Device) -> bool:
    """Only a block that is written out, and right that way, can stay."""
    queries, limit = batch * block.heads * block.queries, device.largest_binding
    fits = limit is None or sizes.at_most(queries * block.keys * _SCORE_BYTES, limit)
    is_square = block.queries == block.keys and block.mask.band == Band()
    is_long = sizes.at_most(_MANY_KEYS, block.keys) and sizes.is_multiple(block.keys, _VECTOR)
    is_few = sizes.at_most(queries, _FEW_QUERIES)
    return bool(block.path) and fits and is_square and is_long and is_few
