"""Every candidate for attention in a model, matched."""

import dataclasses
from collections.abc import Container, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block, NotAttention
from onnx_sdpa_fuse.attention.match.caches import with_cache, with_fixed_cache
from onnx_sdpa_fuse.attention.match.feeders import with_feeders
from onnx_sdpa_fuse.attention.match.operators import match_operator
from onnx_sdpa_fuse.attention.match.softmax import match_softmax
from onnx_sdpa_fuse.attention.match.surroundings import lies_between_products
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import opsets
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.refusals import Refusal, unproven
from onnx_sdpa_fuse.operators import MULTI_HEAD, STANDARD_ATTENTION

_OTHER_SOFTMAXES = ("com.microsoft.QLinearSoftmax", "com.microsoft.BiasSoftmax")
_CANDIDATES = operators.SOFTMAXES | operators.ATTENTIONS | {*_OTHER_SOFTMAXES}


def search(
    facts: dict[ir.Graph, Facts], settled: Container[ir.Node] = (), *, assumes_fills_hide: bool
) -> Iterator[tuple[ir.Node, list[Block] | Refusal]]:
    """`settled` are the fused nodes that an earlier run has chosen."""
    for graph, known in facts.items():
        masks = Masks(known, assumes_fills_hide=assumes_fills_hide)
        for node in graph:
            if kind(node) in _CANDIDATES:
                try:
                    found = _match(node, known, masks, is_settled=node in settled)
                    yield node, [_completed(each, known, masks) for each in found]
                except Refusal as refusal:
                    yield node, refusal
                except UnprovenError as error:
                    yield node, unproven(node, error)


def _match(node: ir.Node, facts: Facts, masks: Masks, *, is_settled: bool) -> list[Block]:
    if not facts.is_live(node):
        raise NotAttention(node, "No output of the model depends on it.")
    if kind(node) == "LogSoftmax":
        raise NotAttention(node, "LogSoftmax gives no attention weights.")
    if kind(node) in _OTHER_SOFTMAXES:
        refusal = Refusal if lies_between_products(node, facts) else NotAttention
        raise refusal(node, "Only the standard Softmax is fused. Fuse before other optimisers.")
    if facts.opset < opsets.OLDEST:
        raise Refusal(
            node, f"The model's opset is {facts.opset}. Export it at {opsets.OLDEST} or later."
        )
    if kind(node) == "Softmax":
        return match_softmax(node, facts, masks)
    if is_settled:
        raise Refusal(node, "This tool emitted it. For other options, fuse the original model.")
    if kind(node) not in (STANDARD_ATTENTION, MULTI_HEAD):
        raise Refusal(node, "It is a fused operator already, and no faster form of it is known.")
    return [match_operator(node, facts)]


def _completed(block: Block, facts: Facts, masks: Masks) -> Block:
    block = with_feeders(with_fixed_cache(with_cache(block, facts), facts), facts)
    has_cache = block.cache is not None or block.has_fixed_cache
    mask, bare_mask = (
        masks.meaning(each, block.shape, has_cache, block.hiding.level)
        for each in (block.bias, block.mask_bias)
    )
    return dataclasses.replace(block, mask=mask, bare_mask=bare_mask)
