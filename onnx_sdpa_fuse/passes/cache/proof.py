"""Prove that a decoder can share its cache, and choose how. Any doubt raises a `Refusal`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import term_tensors
from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.backends.kernels import (
    LARGEST_COUNTED_CACHE,
    STEP_KERNEL_GROUPS,
    STEP_KERNEL_HEADS,
)
from onnx_sdpa_fuse.backends.releases import COUNTED_QUERIES, GIVEN_POSITIONS, WINDOW
from onnx_sdpa_fuse.facts.bias import Band, Tensor, TokenMask
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.store import Facts, fresh
from onnx_sdpa_fuse.graph.queries import (
    element_sources,
    graph_of,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import (
    CACHE_POSITION,
    POSITION_IDS,
)
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.cache.angles import SlotTables, slot_tables
from onnx_sdpa_fuse.passes.cache.columns import Lookup, apart_from_its_lookup
from onnx_sdpa_fuse.passes.cache.decoder import Decoder, runs_on_the_host
from onnx_sdpa_fuse.passes.cache.positions import PastReaders, find_past_readers
from onnx_sdpa_fuse.passes.cache.premises import with_premises
from onnx_sdpa_fuse.passes.cache.sinks import can_demand_flash
from onnx_sdpa_fuse.passes.cache.states import state_after_padding, takes_one_token
from onnx_sdpa_fuse.report.data import Assumption
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.dispatch import dispatch_to
from onnx_sdpa_fuse.routes.flash_limits import keys_fit
from onnx_sdpa_fuse.routes.plan import MaskForm, Plan
from onnx_sdpa_fuse.symbolic.sizes import at_most
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.heads import Head, find_heads
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.padding_readers import check_padding_is_unread, mask_origin
from onnx_sdpa_fuse.tokens.region import TokenRegion, find_region, region_of_blocks_alone

# With a bias, the operator writes out a score for each pair of tokens that it is given.
_LARGEST_WITH_ALL_SCORES = 1024


def decoder_of(analyses: Analyses) -> tuple[Decoder, list[Assumption]]:
    analyses, assumed = with_premises(analyses)
    return _decoder(analyses), assumed


def _decoder(analyses: Analyses) -> Decoder:
    facts, capacity = analyses.main_facts, analyses.options.shared_cache
    backend = analyses.backend
    assert capacity is not None
    cached, lookups = _cached_blocks(analyses)
    first, tokens = cached[0], Tokens(cached[0].batch, cached[0].queries)
    forms = [_form(block, first) for block in cached]
    buffers = {past: present for block in cached for past, present in _buffers(block, facts)}
    if len(buffers) != 2 * len(cached):
        raise Refusal(first.node, "Its blocks share their caches.")
    mask = _mask(first, analyses)
    positions = _positions(analyses, cached, has_mask=mask is not None)
    serves_padding = bool(mask and takes_one_token(first) and state_after_padding(cached, analyses))
    keeps_padding = bool(lookups) or serves_padding or _window_needs_a_bias(forms, analyses)
    if keeps_padding or not backend.has_feature(WINDOW):
        forms = [dataclasses.replace(form, window=None) for form in forms]
    if keeps_padding and not backend.device.takes_any_bias:
        _check_has_no_sinks(cached)
    chunks = _chunks(cached, forms, analyses, has_bias=keeps_padding)
    pairs = list(zip(cached, forms, strict=True))
    plans = [_plan(block, _for_any_run(block, form, backend), analyses) for block, form in pairs]
    row_plans = [_plan(*each, analyses) for each in pairs if _has_branches(analyses)]
    mask_value = base_value(mask.tensor.view) if mask else None
    readers = find_past_readers(cached, facts, buffers, mask_value)
    region, heads = None, list[Head]()
    if mask and tokens.length != 1 and not serves_padding:
        region, heads = _moving_tokens(cached, analyses, readers)
    return Decoder(
        capacity=capacity,
        plans=plans,
        analyses=analyses,
        tokens=tokens,
        buffers=buffers,
        past_readers=readers,
        mask=mask,
        region=None if keeps_padding or chunks == "replayed" or row_plans else region,
        heads=heads,
        positions=positions,
        chunks=chunks,
        slot_tables=_slot_tables(row_plans or plans, positions, analyses, capacity)
        if mask and positions
        else {},
        lookups=lookups,
        serves_padding=serves_padding,
        keeps_padding=keeps_padding,
        row_plans=row_plans,
    )


def _cached_blocks(analyses: Analyses) -> tuple[list[Block], dict[Block, Lookup]]:
    """Return the blocks with their masks alone, and the position biases of those that have one."""
    masks = Masks(analyses.main_facts, assumes_fills_hide=True)
    apart = dict(apart_from_its_lookup(block, masks) for block in analyses.blocks if block.cache)
    if not apart:
        reason = "No attention appends to a past as long as the mask says."
        raise Refusal(analyses.model.graph[-1], reason)
    return list(apart), {block: lookup for block, lookup in apart.items() if lookup}


def _window_needs_a_bias(forms: list[MaskForm], analyses: Analyses) -> bool:
    capacity = analyses.options.shared_cache or 0
    is_outgrown = any(form.window and form.window < capacity for form in forms)
    return is_outgrown and not analyses.backend.has_feature(WINDOW)


def _check_has_no_sinks(cached: list[Block]) -> None:
    for block in (each for each in cached if each.sink):
        raise Refusal(block.node, "It has sinks and needs a bias, and CUDA takes only one of them.")


def _for_any_run(block: Block, form: MaskForm, backend: Backend) -> MaskForm:
    """An operator that cannot be told the positions leaves the rotation where it is."""
    can_rotate = block.rotary is None or backend.has_feature(GIVEN_POSITIONS)
    return form if can_rotate else dataclasses.replace(form, takes_feeders=False)


def _has_branches(analyses: Analyses) -> bool:
    """Cross attention would be copied into each branch, before it is fused."""
    device, blocks = analyses.backend.device, analyses.blocks
    may_branch = analyses.options.guards and device.provider.runs("If", None, analyses.opset)
    return device.pays_for_each_node and may_branch and all(each.cache for each in blocks)


def _chunks(
    cached: list[Block], forms: list[MaskForm], analyses: Analyses, *, has_bias: bool
) -> Literal["counted", "replayed"] | None:
    first = cached[0]
    if all(_replays(block, analyses, has_bias=has_bias) for block in cached):
        return "replayed"
    # A window's bias needs a count of the new tokens, or a first prompt would be told by its width.
    has_window = first.mask.padding is not None and any(form.window for form in forms)
    has_window_bias = has_window and runs_on_the_host(first, analyses.backend)
    return "counted" if first.takes_chunks or has_window_bias else None


def _replays(block: Block, analyses: Analyses, *, has_bias: bool) -> bool:
    """Whether `block` takes several tokens of a batch by reading its cache again.

    Without a mask, the host cannot see how full the cache is, so that means all of it.
    """
    if not analyses.backend.has_feature(COUNTED_QUERIES):
        return block.takes_chunks
    capacity, device = analyses.options.shared_cache or 0, analyses.backend.device
    pays = capacity <= _LARGEST_WITH_ALL_SCORES if has_bias else capacity > LARGEST_COUNTED_CACHE
    is_fast = analyses.options.fast and block.precision in device.counts_slowly
    return is_fast and block.takes_chunks and (pays or bool(block.mask.token_masks))


def _form(block: Block, first: Block) -> MaskForm:
    mask = block.mask
    if mask.band is None and block.bare_mask.band is not None:
        raise Refusal(block.node, "Its position bias is not proven to depend on distance alone.")
    if (
        mask.band is None
        or block.second_mask
        or (mask.band == Band()) != (first.mask.band == Band())
    ):
        raise Refusal(block.node, "Its bias is not proven to be a causal mask with padding.")
    if mask.token_masks and mask.padding is None:
        raise Refusal(block.node, "Its attention mask is not proven to hide just the padding.")
    if mask.padding != first.mask.padding:
        raise Refusal(block.node, "Its attention mask is not that of the other blocks.")
    # Without a causal mask, the model takes one token at a time, for which any mask is causal.
    offset = block.past if mask.band.offset is None else mask.band.offset
    return MaskForm(offset=offset, window=mask.band.window, takes_feeders=True)


def _plan(block: Block, form: MaskForm, analyses: Analyses) -> Plan:
    if any(isinstance(each.factor, Tensor) for each in block.query_scales):
        raise Refusal(block.node, "A factor on its query differs by token.")
    device, capacity = analyses.backend.device, analyses.options.shared_cache or 0
    # Only the device knows how full the buffers are, so a run could not be made to fail.
    if (fits := keys_fit(block, block.precision, device)) and not at_most(capacity, fits.large):
        limit = f"On {device.title}, a cache in 16 bits is right for at most {fits.large:,} tokens"
        raise Refusal(block.node, f"{limit}. Ask for fewer, or stay in float32 with --layers.")
    if block.sink and can_demand_flash(analyses, block.dtype):
        form = dataclasses.replace(form, has_flash=True)
    is_steady = _takes_cudnn(block, analyses.options)
    return dispatch_to(operators.GROUP_QUERY, block, form, analyses, is_steady=is_steady)


def _takes_cudnn(block: Block, options: Options) -> bool:
    """cuDNN plans once for all steps, and once for each new length of a prompt.

    That pays where the steps would otherwise run on flash attention, which is slower on them.
    """
    if options.lengths != "auto":
        return options.lengths == "steady"
    group = block.heads // block.kv_heads
    return options.fast and not (
        block.head_size in STEP_KERNEL_HEADS and group in STEP_KERNEL_GROUPS
    )


def _mask(block: Block, analyses: Analyses) -> TokenMask | None:
    """Return the input that masks padding, with the sizes that it has at run time."""
    if block.mask.padding is None:
        return None
    facts = analyses.main_facts
    value, is_zero = mask_origin(block.mask.padding, facts)
    dtype, is_input = facts.dtype(value), value.is_graph_input()
    if not is_input or dtype is None or facts.rank(value) != 2:
        raise Refusal(block.node, "Its mask is no input of batch by tokens.")
    view = View.of(value, (block.batch, fresh(value, 1)))
    return TokenMask(Tensor(view, dtype), int(is_zero))


def _positions(analyses: Analyses, blocks: Sequence[Block], *, has_mask: bool) -> ir.Value | None:
    """Return `cache_position` if there is no mask, and else the input that may hold positions.

    That one only confirms where the mask ends, and only in runs in which it counts the tokens.
    """
    if not has_mask:
        return cache_position(analyses)
    facts, first = analyses.main_facts, blocks[0]
    tables = [base_value(each) for block in blocks if block.rotary for each in block.rotary.tables]
    of_angles = set(walk(tables, element_sources))
    others = (each for each in analyses.interface.inputs if each not in analyses.interface.masks)
    by_token = [e for e in others if facts.has_shape(e) and facts.shape(e)[1:2] == (first.queries,)]
    named = [each for each in by_token if each.name == POSITION_IDS]
    # With nothing else to go by, the first of them holds the tokens themselves.
    likely = [each for each in by_token if each in of_angles] or named or by_token[1:]
    counts = [e for e in likely if facts.rank(e) == 2 and facts.dtype(e) in INDEX_TYPES]
    return counts[-1] if counts else None


def _slot_tables(
    plans: Sequence[Plan], positions: ir.Value, analyses: Analyses, capacity: int
) -> dict[Block, SlotTables]:
    if not analyses.options.fast or runs_on_the_host(plans[0].block, analyses.backend):
        return {}
    blocks = (plan.block for plan in plans if plan.routes[0].changes.folds_rotary)
    found: dict[tuple[View, ...], SlotTables | None] = {}
    rotating = [(block, block.rotary.tables) for block in blocks if block.rotary]
    for block, tables in rotating:
        if tables not in found:
            found[tables] = slot_tables(block, positions, analyses.main_facts, capacity)
    return {block: each for block, tables in rotating if (each := found[tables])}


def _moving_tokens(
    cached: list[Block], analyses: Analyses, readers: PastReaders
) -> tuple[TokenRegion | None, list[Head]]:
    """Return the layers in which the new tokens move; None if some must see them where they are."""
    try:
        region = _layers(cached, analyses, readers)
    except Refusal as refusal:
        with contextlib.suppress(Refusal):  # The first refusal names the layer in the way.
            return None, _heads(region_of_blocks_alone(cached, analyses.main_facts), analyses)
        raise refusal from None
    return region, _heads(region, analyses)


def _layers(cached: list[Block], analyses: Analyses, readers: PastReaders) -> TokenRegion:
    cross = [
        block
        for block in analyses.blocks
        if not block.cache and block.mask.band == Band() and block.queries != block.keys
    ]
    for block in filter(_differs_by_query, cross):
        raise Refusal(block.node, "Its cross attention has a factor or a mask for each query.")
    # What replaces a reader of the past reads the tokens where they stood.
    region = find_region(
        cached, analyses.main_facts, cross, experts=True, outside=readers.positions
    )
    for block in cached:
        if not region.holds_feeders(block):
            raise Refusal(block.node, "Its query, key and value are not made by its layer.")
    return region


def _heads(region: TokenRegion, analyses: Analyses) -> list[Head]:
    """Return what may read a padded position of `region`. Any other reader is refused."""
    padding = region.blocks[0].mask.padding
    assert padding is not None
    heads = check_padding_is_unread(region, padding, analyses.blocks)
    if refusal := state_after_padding(region.blocks, analyses, heads.overwritten):
        raise refusal
    return find_heads(heads, region, analyses.model, marks_ids=True)


def _differs_by_query(block: Block) -> bool:
    """Such a term would not move along with the tokens. A padding mask is one row for all."""
    bare = (
        dataclasses.replace(block, bias=())
        if block.mask.padding or not block.mask.token_masks
        else block
    )
    return any(each.view.varies_along(2) for each in term_tensors(bare))


def _buffers(block: Block, facts: Facts) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield each past with its present, which must be an input and an output just as they are."""
    assert block.cache is not None
    for view, present in zip(block.cache.past, block.cache.present, strict=True):
        past, graph = base_value(view), graph_of(block.node)
        outputs = [each for each in graph.outputs if trace(each, facts).view == facts.view(present)]
        is_plain = past.is_graph_input() and view == facts.view(past) and len(outputs) == 1
        if not is_plain or (view.shape[1], view.shape[3]) != (block.kv_heads, block.head_size):
            raise Refusal(block.node, "Its cache is changed on its way into or out of the model.")
        yield past, outputs[0]


def cache_position(analyses: Analyses) -> ir.Value | None:
    facts = analyses.main_facts
    named = (each for each in analyses.interface.inputs if each.name == CACHE_POSITION)
    vectors = (each for each in named if facts.has_shape(each) and facts.rank(each) == 1)
    return next((each for each in vectors if facts.dtype(each) in INDEX_TYPES), None)
