"""The exact ways in which a block's mask can reach an operator, fastest first."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import is_aligned
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.routes import chunks, parts
from onnx_sdpa_fuse.routes.plan import (
    AtMost,
    BiasMatches,
    Condition,
    Context,
    LeftPadded,
    MaskForm,
    NoEmptyRow,
    RightPadded,
    Sortable,
    Unpadded,
)
from onnx_sdpa_fuse.routes.targets.base import has_blind_queries
from onnx_sdpa_fuse.symbolic import sizes


class FastForms(NamedTuple):
    """Forms without a bias, and their fallbacks for when no operator takes any.

    For example, not every operator can align a causal flag with a past. A single query then still
    needs no mask, and a prompt without a past only the plain flag.
    """

    forms: Sequence[MaskForm]
    fallbacks: Sequence[MaskForm] = ()


def fast_forms(block: Block, context: Context) -> Iterator[FastForms]:
    mask = block.mask
    unpadded = tuple(map(Unpadded, mask.token_masks))
    if context.device.takes_any_bias and mask.band is None and mask.reach is None:
        return  # Only a guard that builds the whole bias could tell what it means.
    if block.has_fixed_cache and mask.band is None and mask.resembles is not None:
        conditions = (BiasMatches(causal=True, lengths=True), _has_enough_keys(block))
        yield FastForms([MaskForm(conditions, offset=0, lengths=True)])
    elif mask.band == Band() and not mask.token_masks:
        yield FastForms([MaskForm()])
    elif mask.band == Band():
        yield from _padded(block, context, unpadded, _by_length(block, context))
    elif mask.band is not None:
        yield from _causal(block, context, mask.band, unpadded)
        if context.sorts_tokens and mask.padding is not None:
            fits = _has_a_fitting_mask(block)
            yield from _causal(block, context, mask.band, (*fits, LeftPadded(mask.padding)))
    elif mask.reach is not None:
        yield from _in_chunks(block, context, unpadded)
    elif mask.resembles == "padding":
        hides_nothing, hides_tails = (BiasMatches(False, lengths) for lengths in (False, True))
        yield from _padded(
            block, context, (hides_nothing,), [MaskForm((hides_tails,), lengths=True)]
        )
    elif mask.resembles == "causal":
        band = Band(block.keys - block.queries)
        yield from _causal(block, context, band, (BiasMatches(causal=True, lengths=False),))


def general(block: Block, context: Context) -> list[MaskForm]:
    """Forms with the whole bias, of which the last has no condition."""
    decodes = block.cache is not None and not isinstance(block.queries, int)
    if decodes and block.extra_keys == 0 and context.guards and context.device.chooses_kernels:
        return [MaskForm((_one_query(block),), bias=True, one_query=True), MaskForm(bias=True)]
    fits, in_parts = parts.bias_fits(block, context.device), MaskForm(bias=True, in_parts=True)
    if fits is not None and fits.never_holds:
        return [in_parts]
    if fits is not None and context.guards:
        return [MaskForm((fits, *_without_empty_rows(block, context)), bias=True), in_parts]
    return [MaskForm(bias=True)]


def _without_empty_rows(block: Block, context: Context) -> list[Condition]:
    """The route in parts is slower anyway, so it is the one that serves such rows exactly."""
    is_served = has_blind_queries(block, MaskForm(bias=True, in_parts=True), context)
    return [NoEmptyRow(block.mask.padding)] if is_served and block.mask.padding else []


def _one_query(block: Block) -> AtMost:
    return AtMost(block.queries, 1, "one query")


def _has_enough_keys(block: Block) -> AtMost:
    return AtMost(block.queries, block.keys, "no more queries than keys")


def _has_a_fitting_mask(block: Block) -> tuple[Condition, ...]:
    pairs = block.mask.padding_sizes
    return tuple(AtMost(*each, "") for pair in pairs for each in (pair, pair[::-1]))


def _by_length(block: Block, context: Context) -> list[MaskForm]:
    padding = block.mask.padding
    if padding is None:
        return []
    tests: list[Condition] = [RightPadded(padding)]
    if context.sorts_tokens:
        tests.append(Sortable(padding))
    return [MaskForm((*_has_a_fitting_mask(block), test), lengths=True) for test in tests]


def _padded(
    block: Block, context: Context, unpadded: tuple[Condition, ...], by_length: list[MaskForm]
) -> Iterator[FastForms]:
    if context.device.takes_any_bias:  # A guard would cost more than the bias does.
        return
    no_mask = [MaskForm(unpadded)]
    # A single query with key lengths runs on cuDNN, which builds a plan for each number of keys.
    # So cross attention, whose queries may be single, takes lengths only if they are steady.
    avoids_plans = block.cache is None and (block.queries == block.keys or context.is_steady)
    if not by_length or not avoids_plans or not context.device.chooses_kernels:
        yield FastForms(no_mask)
        return
    if not (context.takes_plans(block) and context.shares_mask):
        yield FastForms(by_length, no_mask)
        return
    yield FastForms(no_mask)
    # At 512 tokens, cuDNN with a bias is about as fast as flash with lengths. At 301 it is not.
    if not is_aligned(block.queries):
        yield FastForms(by_length)


def _in_chunks(
    block: Block, context: Context, unpadded: tuple[Condition, ...]
) -> Iterator[FastForms]:
    is_long = chunks.conditions(block)
    if is_long is None:
        return
    # Padding far from any real token sees no key, and only in 16 bits need such a row not match.
    padded = _by_length(block, context)[:1] if block.precision.is_narrow else []
    conditions = padded[0].conditions if padded else unpadded
    form = MaskForm(bias=True, chunks=True)
    fits = filter(None, [parts.bias_fits(chunks.as_chunks(block, form), context.device)])
    yield FastForms([dataclasses.replace(form, conditions=(*is_long, *fits, *conditions))])


def _causal(
    block: Block, context: Context, band: Band, conditions: tuple[Condition, ...]
) -> Iterator[FastForms]:
    # With 5 queries on 3 keys, the first two rows see nothing, and only a bias gets those right.
    has_keys = _has_enough_keys(block)
    if not sizes.at_most(0, band.offset or 0) and has_keys not in conditions:
        conditions = (*conditions, has_keys)
    if band.window is not None:
        if not sizes.at_most(band.window + 1, block.keys):
            fits = AtMost(block.keys, band.window, "all keys within the window")
            yield from _causal(block, context, Band(band.offset), (*conditions, fits))
        yield FastForms([MaskForm(conditions, offset=band.offset, window=band.window)])
        return
    whole = MaskForm(conditions, offset=band.offset)
    if band.offset != block.keys - block.queries or band.offset == 0:
        yield FastForms([whole])
        return
    has_no_past = AtMost(block.keys, block.queries, "no past")
    prompt = MaskForm((*conditions, has_no_past), offset=0, square=True)
    step = MaskForm((*conditions, _one_query(block)), one_query=True)
    fallbacks = [step] if sizes.at_most(1, band.offset) else [step, prompt]
    if sizes.at_most(2, block.queries):
        fallbacks.remove(step)
    # In float32, grouped heads with a past run unfused: right for a step, slow for a prompt.
    is_slow = block.is_grouped and not block.precision.is_narrow and context.device.chooses_kernels
    if is_slow and prompt in fallbacks:
        yield FastForms([prompt])
    yield FastForms([whole], fallbacks)
