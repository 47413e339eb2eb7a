"""The pass: convert every block of a decoder, or refuse the whole model."""

import dataclasses
import functools
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block, NotAttention
from onnx_sdpa_fuse.backends.releases import SHARED_CACHE
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import graph_of, label, name_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.passes.cache.decoder import Decoder, emit_decoder
from onnx_sdpa_fuse.passes.cache.positions import find_positions
from onnx_sdpa_fuse.report.data import Finding, Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.routes import findings
from onnx_sdpa_fuse.routes.context import check_can_be_fused, context_of
from onnx_sdpa_fuse.routes.plan import MaskForm, Plan, Route
from onnx_sdpa_fuse.routes.targets.registry import TARGETS
from onnx_sdpa_fuse.symbolic.views import base_value
from onnx_sdpa_fuse.tokens.region import find_region


def share_cache(analyses: Analyses) -> Proposal:
    cached = [block for block in analyses.blocks if block.cache]
    if not cached and not analyses.interface.pasts:
        return Proposal(["The model has no growing cache, so --shared-cache changes nothing."])
    try:
        decoder = _decoder(cached, analyses)
    except Refusal as refusal:
        reason = refusal.reason.rstrip(".")
        where = "" if name_of(refusal.node) in reason else f" at {label(refusal.node)}"
        raise ConversionError(f"its cache cannot be shared{where}: {reason}") from refusal
    return Proposal(
        list(_findings(decoder)),
        functools.partial(emit_decoder, decoder, analyses),
        features=frozenset({SHARED_CACHE}),
    )


def _decoder(cached: list[Block], analyses: Analyses) -> Decoder:
    graph, capacity = analyses.model.graph, analyses.options.shared_cache
    assert capacity is not None
    for node, match in analyses.matches:
        if isinstance(match, Refusal) and not isinstance(match, NotAttention):
            raise match
        if node.graph is not graph and isinstance(match, list):
            raise Refusal(
                node, "It stands in a branch or loop. Export the decoder without merging."
            )
    if not cached:
        raise Refusal(graph[-1], "No attention appends its keys and values to a past.")
    facts, plans = analyses.facts[graph], [_plan(block, cached[0], analyses) for block in cached]
    buffers = {past: present for block in cached for past, present in _buffers(block, facts)}
    if len(buffers) != 2 * len(cached):
        raise Refusal(cached[0].node, "Its blocks share their caches.")
    region = find_region(cached, facts)
    for block in cached:
        feeders = (*block.unrotated, block.joined_qkv)
        if any(base_value(view) not in region.strides_of for view in feeders if view):
            raise Refusal(block.node, "Its query, key and value are not made by its layer.")
    return Decoder(capacity, plans, region, buffers, find_positions(region, buffers))


def _plan(block: Block, first: Block, analyses: Analyses) -> Plan:
    mask, target = block.mask, TARGETS[operators.GROUP_QUERY]
    if mask.band is None or mask.band.offset is None or block.second_mask:
        raise Refusal(block.node, "Its bias is not proven to be a causal mask with padding.")
    if mask.padding is None:
        raise Refusal(block.node, "No attention mask is proven to tell how full its cache is.")
    if mask.padding != first.mask.padding:
        raise Refusal(block.node, "Its attention mask is not that of the other blocks.")
    check_can_be_fused(block, analyses.options)
    context = dataclasses.replace(context_of(block, analyses, mask_readers=1), is_steady=False)
    form = MaskForm(offset=mask.band.offset, window=mask.band.window, takes_feeders=True)
    objections = target.objections(block, form, context)
    if any(isinstance(each.factor, Tensor) for each in block.query_scales):
        objections.append("a factor on its query differs by token")
    if objections:
        raise Refusal(block.node, f"{target.operator} cannot serve it: {objections[0]}.")
    return Plan(
        block, context, (Route(target.operator, form, target.changes(block, form, context)),)
    )


def _buffers(block: Block, facts: Facts) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each past with its present, which must be an input and an output just as they are."""
    assert block.cache is not None
    for view, present in zip(block.cache.past, block.cache.present, strict=True):
        past, graph = base_value(view), graph_of(block.node)
        outputs = [each for each in graph.outputs if trace(each, facts).view == facts.view(present)]
        if not (past.is_graph_input() and view == facts.view(past) and len(outputs) == 1) or (
            view.shape[1],
            view.shape[3],
        ) != (block.kv_heads, block.head_size):
            raise Refusal(block.node, "Its cache is changed on its way into or out of the model.")
        yield past, outputs[0]


def _findings(decoder: Decoder) -> Iterator[Finding]:
    for plan in decoder.plans:
        yield findings.of_routes(plan)
    block = decoder.plans[0].block
    yield Rewrite("shared cache", name_of(block.node), operators.GROUP_QUERY)
    yield (
        f"Bind one buffer of {decoder.capacity:,} positions as each past and its present. The mask"
        f" ends with the new tokens, or is filled up with zeros to {decoder.capacity:,}."
    )
    if decoder.has_many_rows and decoder.plans[0].context.backend.is_cuda:
        yield "If the batch is always 1, fix that in the export: steps then run a faster kernel."
    if decoder.window:
        yield f"Past {decoder.window:,} tokens, padding between real tokens makes the outputs NaN."
    if not block.is_half and decoder.plans[0].context.backend.is_cuda:
        yield "In float32 the attention has no CUDA kernel. For a GPU, add --float16."
