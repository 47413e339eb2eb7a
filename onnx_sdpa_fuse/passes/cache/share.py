"""The pass: convert every block of a decoder that has a cache, or refuse the whole model."""

import functools
from collections.abc import Iterator

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.releases import SHARED_CACHE
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    kind,
    name_of,
    only_describes,
)
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.interface.buffers import (
    CACHE_POSITION,
    PAST_LENGTH,
    find_first_step_buffers,
)
from onnx_sdpa_fuse.interface.states import find_states
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.emit import emit_decoder
from onnx_sdpa_fuse.passes.cache.first_step import start_buffers
from onnx_sdpa_fuse.passes.cache.premises import refusing_the_model
from onnx_sdpa_fuse.passes.cache.proof import cache_position, decoder_of
from onnx_sdpa_fuse.report.data import Assumption, Detail, Finding, NoEffect, Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.routes import findings


def count_positions_from_the_past(analyses: Analyses) -> Proposal:
    """Prepare a decoder whose causal mask compares the keys with `cache_position`.

    That input will tell how full the cache is, so it counts on from the past by definition.
    """
    facts, given = analyses.main_facts, cache_position(analyses)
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


def _can_share_as_it_is(analyses: Analyses) -> bool:
    """onnxruntime-genai's builder writes such models: they never look at the size of a past."""
    uses = [use for past in analyses.interface.pasts for use in past.value.uses()]
    return all(kind(node) == operators.GROUP_QUERY for node, _ in uses)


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
    elif decoder.chunks == "replayed" and block.precision in backend.device.counts_slowly:
        yield Detail("With a batch fixed at 1, prompts and steps take about a tenth less time.")
    elif decoder.chunks and block.precision in backend.device.counts_slowly:
        yield Detail("With a batch fixed at 1, steps run a faster kernel.")
    if decoder.row_plans and decoder.keeps_padding:
        yield f"Its steps need a bias, with which {backend.device.title} captures none."
    elif decoder.row_plans:
        yield "To capture a step, fix its sizes as the session loads, with a mask of that capacity."
    if decoder.slot_tables:
        yield Detail(f"A position outside 0 to {decoder.capacity - 1:,} makes its row NaN.")
    if any(plan.routes[0].form.has_flash for plan in decoder.plans):
        yield "Its attention sinks need flash attention, so Ampere or later. An older GPU fails."
    elif decoder.plans[0].context.takes_plans(block) and not decoder.keeps_padding:
        yield "On Hopper, each new length of a prompt costs 45 ms. --lengths varying avoids that."
    if decoder.keeps_padding and not (decoder.runs_on_the_host or backend.device.takes_any_bias):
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
