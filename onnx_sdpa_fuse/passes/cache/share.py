"""The pass: convert every block of a decoder, or refuse the whole model."""

import dataclasses
import functools
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.backends.releases import SHARED_CACHE
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import graph_of, label, name_of
from onnx_sdpa_fuse.passes.attention import findings
from onnx_sdpa_fuse.passes.attention.block import Block, NotAttention
from onnx_sdpa_fuse.passes.attention.plan.dispatch import check_default_scale, context_of
from onnx_sdpa_fuse.passes.attention.routes import MaskForm, Plan, Route
from onnx_sdpa_fuse.passes.attention.search import blocks, matches
from onnx_sdpa_fuse.passes.attention.targets.registry import TARGETS
from onnx_sdpa_fuse.passes.attention.tokens.stack import find_stack
from onnx_sdpa_fuse.passes.base import Proposal, Refusal, Survey
from onnx_sdpa_fuse.passes.cache.decoder import Decoder, emit_decoder
from onnx_sdpa_fuse.passes.cache.positions import find_positions
from onnx_sdpa_fuse.report.data import Finding, Rewrite
from onnx_sdpa_fuse.symbolic.views import base_value


def share_cache(survey: Survey) -> Proposal:
    cached = [block for block in blocks(survey) if block.cache]
    graph = survey.model.graph
    if not cached and not any("past" in str(value.name) for value in graph.inputs):
        return Proposal(["The model has no growing cache, so --shared-cache changes nothing."])
    try:
        decoder = _decoder(cached, survey)
    except Refusal as refusal:
        reason = refusal.reason.rstrip(".")
        where = "" if name_of(refusal.node) in reason else f" at {label(refusal.node)}"
        raise ConversionError(f"its cache cannot be shared{where}: {reason}") from refusal
    return Proposal(
        list(_findings(decoder)),
        functools.partial(emit_decoder, decoder, survey),
        features=frozenset({SHARED_CACHE}),
    )


def _decoder(cached: list[Block], survey: Survey) -> Decoder:
    graph, capacity = survey.model.graph, survey.options.shared_cache
    assert capacity is not None
    for node, match in matches(survey):
        if isinstance(match, Refusal) and not isinstance(match, NotAttention):
            raise match
        if node.graph is not graph and isinstance(match, list):
            raise Refusal(
                node, "It stands in a branch or loop. Export the decoder without merging."
            )
    if not cached:
        raise Refusal(graph[-1], "No attention appends its keys and values to a past.")
    facts, plans = survey.facts[graph], [_plan(block, cached[0], survey) for block in cached]
    buffers = {past: present for block in cached for past, present in _buffers(block, facts)}
    if len(buffers) != 2 * len(cached):
        raise Refusal(cached[0].anchor, "Its blocks share their caches.")
    stack = find_stack(cached, facts)
    for block in cached:
        supplies = (*block.unrotated, block.packed)
        if any(base_value(view) not in stack.places for view in supplies if view):
            raise Refusal(block.anchor, "Its query, key and value are not made by its layer.")
    return Decoder(capacity, plans, stack, buffers, find_positions(stack, buffers))


def _plan(block: Block, first: Block, survey: Survey) -> Plan:
    mask, target = block.mask, TARGETS[traits.GROUP_QUERY]
    if mask.band is None or mask.band.offset is None or block.second_mask:
        raise Refusal(block.anchor, "Its bias is not proven to be a causal mask with padding.")
    if mask.padding is None:
        raise Refusal(block.anchor, "No attention mask is proven to tell how full its cache is.")
    if mask.padding != first.mask.padding:
        raise Refusal(block.anchor, "Its attention mask is not that of the other blocks.")
    if survey.options.strict_scale:
        check_default_scale(block)
    context = dataclasses.replace(context_of(block, survey, sharers=1), is_steady=False)
    form = MaskForm(offset=mask.band.offset, window=mask.band.window, takes_supplies=True)
    objections = target.objections(block, form, context)
    objections += ["a factor on its query differs by token"] * any(
        isinstance(e.factor, Tensor) for e in block.query_scales
    )
    if objections:
        raise Refusal(block.anchor, f"{target.operator} cannot serve it: {objections[0]}.")
    return Plan(
        block, context, (Route(target.operator, form, target.changes(block, form, context)),)
    )


def _buffers(block: Block, facts: Facts) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each past with its present, which must be an input and an output just as they are."""
    assert block.cache is not None
    for view, present in zip(block.cache.past, block.cache.present, strict=True):
        past, graph = base_value(view), graph_of(block.anchor)
        outputs = [each for each in graph.outputs if trace(each, facts).view == facts.view(present)]
        if (
            not (past.is_graph_input() and view == facts.view(past) and len(outputs) == 1)
            or view.shape[1::2] != block.key.view.shape[1::2]
        ):
            raise Refusal(block.anchor, "Its cache is changed on its way into or out of the model.")
        yield past, outputs[0]


def _findings(decoder: Decoder) -> Iterator[Finding]:
    for plan in decoder.plans:
        yield findings.of_routes(plan)
    block = decoder.plans[0].block
    yield Rewrite("shared cache", name_of(block.anchor), traits.GROUP_QUERY)
    yield (
        f"Bind one buffer of {decoder.capacity:,} positions as each past and its present. The mask"
        f" ends with the new tokens, or is filled up with zeros to {decoder.capacity:,}."
    )
    if decoder.has_many_rows and decoder.plans[0].context.backend.picks_kernels:
        yield "If the batch is always 1, fix that in the export: steps then run a faster kernel."
    if decoder.window:
        yield f"Past {decoder.window:,} tokens, padding between real tokens makes the outputs NaN."
    if not block.is_half and decoder.plans[0].context.backend.has_own_memory:
        yield "In float32 the attention has no CUDA kernel. For a GPU, add --float16."
