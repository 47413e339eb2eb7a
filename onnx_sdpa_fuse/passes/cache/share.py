"""The pass: convert every block of a decoder that has a cache, or refuse the whole model."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import term_tensors
from onnx_sdpa_fuse.backends.kernels import STEP_KERNEL_GROUPS, STEP_KERNEL_HEADS
from onnx_sdpa_fuse.backends.releases import SHARED_CACHE
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.facts.bias import Band, Tensor, TokenMask
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.store import Facts, fresh
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    element_sources,
    graph_of,
    kind,
    name_of,
    only_describes,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import (
    CACHE_POSITION,
    PAST_LENGTH,
    POSITION_IDS,
    find_first_step_buffers,
)
from onnx_sdpa_fuse.interface.states import find_states
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.cache.angles import SlotTables, slot_tables
from onnx_sdpa_fuse.passes.cache.columns import apart_from_its_lookup
from onnx_sdpa_fuse.passes.cache.decoder import Decoder, emit_decoder, runs_on_the_host
from onnx_sdpa_fuse.passes.cache.first_step import start_buffers
from onnx_sdpa_fuse.passes.cache.positions import PastReaders, find_past_readers
from onnx_sdpa_fuse.passes.cache.premises import refusing_the_model, with_premises
from onnx_sdpa_fuse.passes.cache.sinks import can_demand_flash
from onnx_sdpa_fuse.passes.cache.states import state_after_padding
from onnx_sdpa_fuse.report.data import Assumption, Detail, Finding, NoEffect, Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.routes import findings
from onnx_sdpa_fuse.routes.dispatch import dispatch_to
from onnx_sdpa_fuse.routes.plan import MaskForm, Plan
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.heads import Head, find_heads
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.padding_readers import check_padding_is_unread, mask_origin
from onnx_sdpa_fuse.tokens.region import TokenRegion, find_region, region_of_blocks_alone


def count_positions_from_the_past(analyses: Analyses) -> Proposal:
    """Prepare a decoder whose causal mask compares the keys with `cache_position`.

    That input will tell how full the cache is, so it counts on from the past by definition.
    """
    facts, given = analyses.main_facts, _cache_position(analyses)
    unproven = [block for block in analyses.blocks if block.cache and block.mask.band is None]
    if not unproven or given is None or unproven[0].node.graph is not analyses.model.graph:
        return Proposal()
    block = unproven[0]
    if facts.shape(given) != (block.queries,):
        return Proposal()

    def emit(edit: Edit) -> None:
        builder = edit.builder(analyses.model.graph)
        counted = builder.op("Range", *map(builder.scalar, (block.past, block.keys, 1)))
        typed = builder.cast(counted, facts.dtype(given) or INT64)
        for node, index in given.uses():
            if not only_describes(node, given):
                edit.replace_input(node, index, typed)

    assumed = Assumption(f"'{CACHE_POSITION}' counts on from the past, as transformers defines it.")
    return Proposal([assumed], emit, only_prepares=True)


def _cache_position(analyses: Analyses) -> ir.Value | None:
    facts = analyses.main_facts
    named = (each for each in analyses.interface.inputs if each.name == CACHE_POSITION)
    vectors = (each for each in named if facts.has_shape(each) and facts.rank(each) == 1)
    return next((each for each in vectors if facts.dtype(each) in INDEX_TYPES), None)


def share_cache(analyses: Analyses) -> Proposal:
    with refusing_the_model():
        return _proposal(analyses)


def _proposal(analyses: Analyses) -> Proposal:
    model, wanted = analyses.model, analyses.options.shared_cache
    shared = analyses.interface.shared_cache
    if shared and shared.capacity != wanted:
        raise ConversionError(f"its cache is shared already, at {shared.capacity:,} tokens")
    if shared or find_first_step_buffers(model):
        return Proposal(["The cache is shared already, so --shared-cache changes nothing."])
    cached = [block for block in analyses.blocks if block.cache]
    if not cached and not analyses.interface.pasts:
        unchanged = Proposal(
            [NoEffect("It has no growing cache, so --shared-cache changes nothing.")]
        )
        return start_buffers(analyses) or unchanged
    if not cached and _can_share_as_it_is(analyses):
        note = "Its GroupQueryAttention nodes take a shared cache as they are, of any capacity."
        return Proposal([note])
    decoder, assumed = decoder_of(analyses)
    return Proposal(
        [*_findings(decoder), *assumed],
        functools.partial(emit_decoder, decoder),
        features=frozenset({SHARED_CACHE}),
    )


def decoder_of(analyses: Analyses) -> tuple[Decoder, list[Assumption]]:
    analyses, assumed = with_premises(analyses)
    return _decoder(analyses), assumed


def _can_share_as_it_is(analyses: Analyses) -> bool:
    """onnxruntime-genai's builder writes such models: they never look at the size of a past."""
    uses = [use for past in analyses.interface.pasts for use in past.value.uses()]
    return all(kind(node) == operators.GROUP_QUERY for node, _ in uses)


def _decoder(analyses: Analyses) -> Decoder:
    facts, capacity = analyses.main_facts, analyses.options.shared_cache
    assert capacity is not None
    masks = Masks(facts, assumes_fills_hide=True)
    apart = dict(apart_from_its_lookup(block, masks) for block in analyses.blocks if block.cache)
    cached, lookups = list(apart), {block: each for block, each in apart.items() if each}
    if not cached:
        raise Refusal(
            analyses.model.graph[-1], "No attention appends to a past as long as the mask says."
        )
    first, tokens = cached[0], Tokens(cached[0].batch, cached[0].queries)
    forms = [_form(block, first) for block in cached]
    buffers = {past: present for block in cached for past, present in _buffers(block, facts)}
    if len(buffers) != 2 * len(cached):
        raise Refusal(first.node, "Its blocks share their caches.")
    mask = _mask(first, analyses)
    positions = _positions(analyses, cached, has_mask=mask is not None)
    is_step = tokens.length == 1
    serves_padding = bool(mask and is_step and state_after_padding(cached, analyses))
    keeps_padding = bool(lookups) or serves_padding
    if keeps_padding:  # The bias holds the window.
        forms = [dataclasses.replace(form, window=None) for form in forms]
        _check_take_a_bias(cached)
    chunks: Literal["counted", "replayed"] | None = None
    if all(map(analyses.replays, cached)) and not keeps_padding:
        chunks = "replayed"
    elif first.takes_chunks or (mask and _has_a_window_on_the_host(forms, first, analyses)):
        chunks = "counted"
    plans = [_plan(block, form, analyses) for block, form in zip(cached, forms, strict=True)]
    tables = {}
    if (
        analyses.options.fast
        and mask
        and positions
        and not runs_on_the_host(first, analyses.backend)
    ):
        rotating = [plan.block for plan in plans if plan.routes[0].changes.folds_rotary]
        tables = _slot_tables(rotating, positions, facts, capacity)
    readers = find_past_readers(
        cached, facts, buffers, base_value(mask.tensor.view) if mask else None
    )
    region, heads = None, list[Head]()
    if keeps_padding and mask and not is_step:
        heads = _heads(region_of_blocks_alone(cached, facts), analyses)
    elif mask and not is_step:
        region, heads = _moving_tokens(cached, analyses, readers)
    return Decoder(
        capacity=capacity,
        plans=plans,
        analyses=analyses,
        tokens=tokens,
        buffers=buffers,
        past_readers=readers,
        mask=mask,
        region=None if chunks == "replayed" else region,
        heads=heads,
        positions=positions,
        chunks=chunks,
        slot_tables=tables,
        lookups=lookups,
        serves_padding=serves_padding,
    )


def _check_take_a_bias(blocks: Sequence[Block]) -> None:
    for block in (each for each in blocks if each.sink):
        raise Refusal(
            block.node, "It has sinks and needs a bias. CUDA's kernel takes only one of them."
        )


def _has_a_window_on_the_host(forms: list[MaskForm], first: Block, analyses: Analyses) -> bool:
    """Its bias needs a count of the new tokens, or a first prompt would be told by its width."""
    return any(form.window for form in forms) and runs_on_the_host(first, analyses.backend)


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
        return _cache_position(analyses)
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
    blocks: Sequence[Block], positions: ir.Value, facts: Facts, capacity: int
) -> dict[Block, SlotTables]:
    found: dict[tuple[View, ...], SlotTables | None] = {}
    rotating = [(block, block.rotary.tables) for block in blocks if block.rotary]
    for block, tables in rotating:
        if tables not in found:
            found[tables] = slot_tables(block, positions, facts, capacity)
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


def _findings(decoder: Decoder) -> Iterator[Finding]:
    for plan in decoder.plans:
        yield findings.of_routes(plan)
        yield from findings.of_fills(plan.block)
    block, backend = decoder.plans[0].block, decoder.plans[0].context.backend
    yield Rewrite("shared cache", name_of(block.node), operators.GROUP_QUERY)
    capacity = f"{decoder.capacity:,} positions"
    yield f"Bind one buffer of {capacity} as each past and its present."
    yield _how_full(decoder) if decoder.mask is None else Detail(_how_full(decoder))
    if states := find_states(decoder.analyses.model.graph):
        yield f"Its {len(states)} states keep their size. Zero them for each conversation."
    if decoder.takes_one_token:
        yield "It has no causal mask, so it now takes exactly one token in each run."
    elif decoder.chunks == "replayed":
        yield Detail("With a batch fixed at 1, prompts and steps take about a tenth less time.")
    elif decoder.chunks and block.precision in backend.device.counts_slowly:
        yield Detail("With a batch fixed at 1, steps run a faster kernel.")
    if decoder.slot_tables:
        yield Detail(f"A position outside 0 to {decoder.capacity - 1:,} makes its row NaN.")
    if any(plan.routes[0].form.has_flash for plan in decoder.plans):
        yield "Its attention sinks need flash attention, so Ampere or later. An older GPU fails."
    elif decoder.plans[0].context.takes_plans(block) and not decoder.keeps_padding:
        yield "On Hopper, each new length of a prompt costs 45 ms. --lengths varying avoids that."
    if decoder.keeps_padding and not decoder.runs_on_the_host:
        yield "With its bias, a step reads the whole capacity. Keep that small."
    if decoder.windows and decoder.mask and not decoder.runs_on_the_host:
        window = f"{decoder.windows[0]:,} tokens"
        yield f"Past {window}, padding between real tokens makes its row NaN. Pad on the left."
    if backend.device.repeats_whole_cache and block.is_grouped:
        yield f"On {backend.device.title}, each step copies the whole capacity. Keep that small."
    if objection := backend.objection(operators.GROUP_QUERY, block.dtype):
        yield f"Attention will run on the CPU, as {objection}. Add --float16."


def _how_full(decoder: Decoder) -> str:
    if decoder.mask is None and decoder.positions is not None:
        return f"The first element of '{decoder.positions.name}' says how many are filled."
    if decoder.mask is None:
        return f"The new input '{PAST_LENGTH}', one int64, says how many are filled."
    return "The new tokens end with the mask or, if it is filled up, with its last real token."
