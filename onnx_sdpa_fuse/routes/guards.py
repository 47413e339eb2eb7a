"""The run-time tests that choose a route. Layers with the same mask share them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.routes import bias as biases
from onnx_sdpa_fuse.routes.plan import (
    AtMost,
    BiasMatches,
    Condition,
    LeftPadded,
    NoEmptyRow,
    Plan,
    RightPadded,
    Sortable,
    Unpadded,
)
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.order import differs, holds


class Guard(NamedTuple):
    passes: ir.Value
    lengths: ir.Value | None = None  # [batch], from a test that measures them.


def tested(builder: Builder, plan: Plan, condition: Condition) -> Guard:
    is_on_host = not plan.context.device.provider.has_int64
    match condition:
        case AtMost(small, large):
            return Guard(builder.op("Less", builder.shape((small - large,)), builder.shape((1,))))
        case Unpadded(token_mask) if is_on_host and token_mask.tensor.dtype in (BOOL, INT64):
            return Guard(_is_unpadded_on_host(builder, token_mask))
        case Unpadded(token_mask):
            return Guard(_none(builder, differs(builder, token_mask, token_mask.visible)))
        case NoEmptyRow(token_mask):
            return Guard(_has_no_empty_row(builder, token_mask))
        case RightPadded() | LeftPadded() | Sortable():
            return _with_lengths(builder, condition)
        case _:
            return _bias_matches(builder, plan.block, condition)


def all_hold(builder: Builder, tests: Sequence[ir.Value], device: Device) -> ir.Value:
    """Join `tests`. In int64 they stay on the host, where the device has no kernels for that."""
    if device.provider.has_int64 or len(tests) == 1:
        return functools.reduce(functools.partial(builder.op, "And"), tests)
    failed = (_count_unless(builder, each, True) for each in tests)
    total = functools.reduce(functools.partial(builder.op, "Add"), failed)
    return builder.op("Less", total, builder.constant(1, INT64))


def count_of_real(builder: Builder, mask: TokenMask) -> ir.Value:
    """Return the mask in int64, with 1 at the real tokens. A Cast would leave the host."""
    flags, at_padding = _as_stored(builder, mask), not mask.visible
    if mask.tensor.dtype != BOOL:
        flags = builder.op("Equal", flags, builder.constant(0, mask.tensor.dtype))
        at_padding = not at_padding
    counts = _count_unless(builder, flags, at_padding)
    return builder.view(dataclasses.replace(mask.tensor.view, base=counts))


def _as_stored(builder: Builder, mask: TokenMask) -> ir.Value:
    """A Reshape of booleans would take them to the device."""
    view = mask.tensor.view
    return builder.view(View.of(view.base, view.base_shape))


def _is_unpadded_on_host(builder: Builder, token_mask: TokenMask) -> ir.Value:
    """The mask is there already, and a test on the device would have to be read back."""
    flags, wanted = _as_stored(builder, token_mask), bool(token_mask.visible)
    if token_mask.tensor.dtype != BOOL:
        flags, wanted = builder.op("Equal", flags, builder.constant(wanted, INT64)), True
    padded = builder.sum(_count_unless(builder, flags, wanted))
    return builder.op("Less", padded, builder.constant(1, INT64))


def _has_no_empty_row(builder: Builder, token_mask: TokenMask) -> ir.Value:
    by_row = builder.sum(count_of_real(builder, token_mask), -1)
    return builder.op("Greater", builder.op("ReduceMin", by_row, keepdims=0), builder.scalar(0))


def _count_unless(builder: Builder, flags: ir.Value, wanted: bool) -> ir.Value:
    """Return 0 where `flags` are as `wanted`, and else 1. A Cast would run on the device."""
    return builder.op("Where", flags, *(builder.constant(e, INT64) for e in (not wanted, wanted)))


def _none(builder: Builder, flags: ir.Value) -> ir.Value:
    return builder.op("Less", builder.sum(builder.cast(flags, FLOAT)), builder.constant(0.5))


def _with_lengths(builder: Builder, condition: RightPadded | LeftPadded | Sortable) -> Guard:
    """In the mask's own sizes: another test compares those with the block's."""
    token_mask = condition.token_mask
    visible = holds(builder, token_mask, token_mask.visible)
    batch, *_, keys = token_mask.tensor.view.shape
    lengths = _lengths(builder, visible, 1)
    if isinstance(condition, RightPadded):
        wrong = builder.op("Xor", _before(builder, keys, lengths), visible)
    elif isinstance(condition, LeftPadded):
        starts = builder.op("Sub", builder.on_device(keys), lengths)
        wrong = builder.op("Xor", _before(builder, keys, starts), builder.op("Not", visible))
    else:
        wrong = builder.op("Less", builder.sum(builder.cast(visible, INT64), 3), lengths)
    if token_mask.tensor.dtype != BOOL:
        others = (differs(builder, token_mask, number) for number in (0, 1))
        wrong = builder.op("Or", wrong, builder.op("And", *others))
    if isinstance(condition, LeftPadded):  # The causal flag hides the padding once it has moved.
        return Guard(_none(builder, wrong))
    return Guard(_none(builder, wrong), builder.reshape(lengths, (batch, 1, 1, 1), (batch,)))


def _bias_matches(builder: Builder, block: Block, condition: BiasMatches) -> Guard:
    bias = biases.with_all_keys(builder, biases.combined(builder, block), block.keys)
    value = builder.converted(View.of(bias.value, bias.shape), bias.dtype, FLOAT)
    visible = builder.op("Equal", value, builder.constant(0))
    if not (condition.causal or condition.lengths):
        return Guard(_none(builder, builder.op("Not", visible)))
    ends, lengths = builder.on_device(block.keys), None
    if condition.lengths:
        last_row = builder.slice(builder.slice(visible, 2, -1, bias.shape[2]), 1, 0, 1)
        ends = _lengths(builder, last_row, block.queries if condition.causal else 1)
        lengths = _per_batch(builder, block, ends, bias.shape[0])
    if condition.causal:
        first = builder.op("Sub", ends, builder.on_device(block.queries - 1))
        ends = builder.op("Add", first, biases.positions(builder, block.queries, 2))
    just_above = np.nextafter(np.float32(block.hiding.level), np.float32(0))
    hidden = builder.op("Less", value, builder.constant(just_above))
    is_position_bias = builder.op("Not", builder.op("Or", visible, hidden))
    wrong = builder.op("Xor", _before(builder, block.keys, ends), visible)
    return Guard(_none(builder, builder.op("Or", wrong, is_position_bias)), lengths)


def _before(builder: Builder, keys: Size, ends: ir.Value) -> ir.Value:
    return builder.op("Less", biases.positions(builder, keys, 3), ends)


def _lengths(builder: Builder, visible: ir.Value, fewest: Size) -> ir.Value:
    """A row with fewer visible keys than `fewest` gets a length that it then fails to match.

    Counting in integers keeps the lengths exact if the model is later converted to float16.
    """
    count = builder.sum(builder.cast(visible, INT64), 3)
    return builder.op("Max", count, builder.on_device(fewest))


def _per_batch(builder: Builder, block: Block, lengths: ir.Value, count: Size) -> ir.Value:
    view = View.of(lengths, (count, 1, 1, 1))
    return builder.view(view.reshape((count,)).expand((block.batch,)))
