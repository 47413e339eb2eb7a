"""The exact ways in which a block's mask can reach an operator, fastest first."""

import dataclasses
from collections.abc import Iterator

from . import sizes
from .block import Band, Block
from .routes import AtMost, BiasMatches, Form, RightPadded, Setting, Test, Unpadded
from .targets.base import is_aligned

# Each entry lists forms that together replace one faster form, for when no operator takes that.
Choices = list[list[Form]]


def shortcuts(block: Block, setting: Setting) -> Iterator[Choices]:
    """Forms without a bias. Of each `Choices`, the first entry that has an operator counts."""
    mask = block.mask
    if block.has_fixed_cache and mask.band is None and mask.resembles is not None:
        tests = (BiasMatches(True, True), _has_enough_keys(block))
        yield [[Form(tests, offset=0, lengths=True)]]
    elif mask.band == Band() and not mask.switches:
        yield [[Form()]]
    elif mask.band == Band():
        by_length = RightPadded(mask.padding) if mask.padding else None
        yield from _padded(block, setting, tuple(map(Unpadded, mask.switches)), by_length)
    elif mask.band is not None:
        yield from _causal(block, setting, mask.band, tuple(map(Unpadded, mask.switches)))
    elif mask.resembles == "padding":
        yield from _padded(block, setting, (BiasMatches(False, False),), BiasMatches(False, True))
    elif mask.resembles == "causal":
        band = Band(block.keys - block.queries)
        yield from _causal(block, setting, band, (BiasMatches(True, False),))


def general(block: Block, setting: Setting) -> list[Form]:
    """Forms with the whole bias, of which the last needs no test."""
    decodes = block.cache is not None and not isinstance(block.queries, int) and not block.sink
    if decodes and setting.guards and setting.device == "cuda":
        return [Form((_one_query(block),), bias=True, one_query=True), Form(bias=True)]
    return [Form(bias=True)]


def _one_query(block: Block) -> AtMost:
    return AtMost(block.queries, 1, "one query")


def _has_enough_keys(block: Block) -> AtMost:
    return AtMost(block.queries, block.keys, "no more queries than keys")


def _padded(
    block: Block, setting: Setting, unpadded: tuple[Test, ...], by_length: Test | None
) -> Iterator[Choices]:
    no_mask = [Form(unpadded)]
    # One query with lengths goes to cuDNN, whose plans only keys of a fixed length can afford.
    is_safe = block.cache is None and (block.queries == block.keys or setting.is_steady)
    if by_length is None or not is_safe or setting.device == "cpu":
        yield [no_mask]
    elif not (setting.is_steady and block.is_half and setting.shares_mask):
        yield [[Form((by_length,), lengths=True)], no_mask]
    else:
        yield [no_mask]
        # On aligned lengths, cuDNN with a bias is about as fast as flash with lengths.
        if not is_aligned(block.queries):
            yield [[Form((by_length,), lengths=True)]]


def _causal(
    block: Block, setting: Setting, band: Band, tests: tuple[Test, ...]
) -> Iterator[Choices]:
    has_keys = _has_enough_keys(block)
    if not sizes.at_most(0, band.offset or 0) and has_keys not in tests:
        tests = (*tests, has_keys)
    if band.window is not None:
        windowed = Form(tests, offset=band.offset, window=band.window)
        if not sizes.at_most(band.window + 1, block.keys):
            fits = AtMost(block.keys, band.window, "all keys within the window")
            yield from _causal(block, setting, Band(band.offset), (*tests, fits))
        yield [[windowed]]
        return
    whole = Form(tests, offset=band.offset)
    if band.offset != block.keys - block.queries or band.offset == 0:
        yield [[whole]]
        return
    is_prompt = AtMost(block.keys, block.queries, "no past")
    prompt = dataclasses.replace(whole, tests=(*tests, is_prompt), offset=0, square=True)
    step = Form((*tests, _one_query(block)), one_query=True)
    parts = [step] if sizes.at_most(1, band.offset) else [step, prompt]
    if sizes.at_most(2, block.queries):
        parts.remove(step)
    # In float32, grouped heads with a past run unfused: right for a step, slow for a prompt.
    is_slow = block.is_grouped and not block.is_half and setting.device == "cuda"
    if is_slow and prompt in parts:
        yield [[prompt]]
    yield [[whole], parts]
