"""What every target provides, and the kernel limits that they share."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import (
    ALIGNMENT,
    LARGEST_FLASH_HEAD,
    LARGEST_GRID,
    MOST_CHANNELS_OFF_THE_GRID,
    Kernel,
    is_aligned,
)
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.routes.plan import AtMost, Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

FLOAT32_HINT = "float32: --float16 brings flash attention"
PLAN_COST = "cuDNN would build a plan, of 45 ms or more, for every new length"


class Counts(NamedTuple):
    """How many keys each row has, and what else a shared cache must tell the operator."""

    keys: ir.Value
    queries: ir.Value | None = None  # How many of each row's new tokens are real.
    total: Size | None = None  # The length to announce; None unless the cache is shared.
    # Changes the operator's inputs, by role.
    adapt: Callable[[dict[str, ir.Value]], dict[str, ir.Value]] = dict


@dataclass(frozen=True)
class Operands:
    """Ready for the operator. Views are [batch, heads, length, size]."""

    query: View
    key: View
    value: View
    past: tuple[ir.Value, ...]
    bias: ir.Value | None  # [1 or batch, 1 or heads, queries, keys]
    counts: Counts | None
    changes: OperandChanges
    scale: float | None  # None for the operator's default.
    extra_tokens: sizes.Size = 0  # How many more queries and keys the bias has than the views.
    bias_in_parts: View | None = None  # In place of `bias`, which is then never written out whole.


class Emitted(NamedTuple):
    output: View  # [batch, heads, queries, size]
    present: tuple[ir.Value, ...] = ()


class Target(abc.ABC):
    name: ClassVar[str]
    operator: ClassVar[str]
    projects: ClassVar[bool] = False

    @abc.abstractmethod
    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        """Why the operator cannot compute this exactly."""

    def drawbacks(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        """Why a later target would be faster for this block. The backend has general reasons."""
        return []

    def gains_from_feeders(self, block: Block, form: MaskForm, context: Context) -> bool:
        """Whether it beats the other targets by also doing the work of the nodes before it."""
        return False

    @abc.abstractmethod
    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges: ...

    @abc.abstractmethod
    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel: ...

    @abc.abstractmethod
    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted: ...

    def opset(self, form: MaskForm) -> int:
        """The oldest standard opset in which the node can stand."""
        return 1

    def conditions(self, block: Block, form: MaskForm) -> tuple[AtMost, ...]:
        """Limits on the sizes, which a guard must test."""
        return ()


def has_odd_heads(block: Block) -> bool:
    """Whether zeros appended to each head would make a fast kernel eligible."""
    pair = block.head_size, block.value_size
    return all(isinstance(size, int) for size in pair) and not all(map(is_aligned, pair))


def flash_head(block: Block, context: Context) -> Size | None:
    """The size to which heads must be padded for a device's only flash kernel; None if they fit."""
    multiple = context.device.flash_head_multiple
    if multiple is None:
        return None
    larger = sizes.derive("max", block.head_size, block.value_size)
    size = sizes.derive("floor", larger + multiple - 1, multiple) * multiple
    return None if size == block.head_size == block.value_size else size


def has_blind_queries(block: Block, form: MaskForm, context: Context) -> bool:
    """Whether real tokens may see no key, and the kernel would still heed their scores.

    The original gives them the mean of the values. Under a known mask, they are padding, and
    only an encoder's last route cares for them.
    """
    mask = block.bare_mask
    is_understood = mask.band or mask.reach or mask.token_masks or mask.resembles
    is_cared_for = not is_understood or (form.in_parts and mask.band == Band())
    is_plain = form.bias and block.mask_bias and block.extra_keys == 0
    is_wider = context.device.adds_bias_widely and block.precision.has_short_range
    return bool(is_wider and is_plain and is_cared_for)


def head_limit(block: Block, changes: OperandChanges, largest: int) -> str:
    """What about the head sizes rules out a kernel that takes up to `largest`, if anything."""
    for size in (block.head_size, block.value_size):
        if not isinstance(size, int):
            return "the head size is known only at run time"
        if size > largest:
            return f"head size {size} is above {largest}"
        if size % ALIGNMENT and not changes.pads_heads:
            return f"head size {size} is not a multiple of {ALIGNMENT}"
    return ""


def flash_limit(block: Block, form: MaskForm, changes: OperandChanges) -> str:
    """What keeps flash attention from a block, whatever the operator."""
    if not block.precision.is_narrow or changes.widens:
        return FLOAT32_HINT
    if form.bias:
        return "flash attention takes no mask or bias"
    if block.head_size != block.value_size:
        return "flash attention needs equal key and value head sizes"
    return head_limit(block, changes, LARGEST_FLASH_HEAD)


def can_fold_cache(block: Block) -> bool:
    """On CUDA, Attention appends grouped heads of an odd size to their past wrongly."""
    is_even = is_aligned(block.head_size) and is_aligned(block.value_size)
    return block.cache is not None and is_even and not overflows_the_grid(block)


def has_keys_on_the_grid(block: Block) -> bool:
    """Whether the CUDA kernels that append or repeat the block's keys limit their number."""
    heads = block.heads if block.is_grouped or block.cache else 0
    return sizes.at_most(MOST_CHANNELS_OFF_THE_GRID + 1, heads * block.head_size)


def overflows_the_grid(block: Block) -> bool:
    return has_keys_on_the_grid(block) and sizes.at_most(LARGEST_GRID + 1, block.keys)


def appends_in_step(block: Block, form: MaskForm) -> bool:
    """Whether the causal triangle is that of new keys, one per query, after the block's past."""
    return form.offset == block.past and block.key.view.shape[2] == block.queries


def is_stored_by_head(key: View, value: View) -> bool:
    """Whether key and value lie as [batch, heads, length, size], and would need a Transpose."""
    return all(view.is_plain and not view.transpose((0, 2, 1, 3)).is_plain for view in (key, value))


def from_rows(output: ir.Value, operands: Operands) -> View:
    """An output of [batch, queries, heads * size], as [batch, heads, queries, size]."""
    batch, heads, queries, _ = operands.query.shape
    return View.by_head(output, (batch, heads, queries, operands.value.shape[3]))
