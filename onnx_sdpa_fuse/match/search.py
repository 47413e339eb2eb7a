"""Every candidate for attention in a model, matched."""

import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from ..block import Block, Refusal
from ..facts.masks import Masks
from ..facts.store import RULE_FAILURES, Facts
from ..graphs import is_ours, kind
from .caches import with_cache
from .fixed_caches import with_fixed_cache
from .operators import MULTI_HEAD, STANDARD, match_operator
from .projections import with_projection
from .rotary import with_rotary
from .softmax import match_softmax

SOFTMAXES = ("Softmax", "LogSoftmax")
ATTENTION_OPERATORS = (
    STANDARD,
    MULTI_HEAD,
    "com.microsoft.GroupQueryAttention",
    "com.microsoft.Attention",
)
_OLDEST_OPSET = 11


def search(facts: dict[ir.Graph, Facts]) -> Iterator[tuple[ir.Node, Block | Refusal]]:
    for graph, known in facts.items():
        masks = Masks(known)
        for node in graph:
            if kind(node) in SOFTMAXES + ATTENTION_OPERATORS:
                try:
                    yield node, _completed(_match(node, known, masks), known, masks)
                except Refusal as refusal:
                    yield node, refusal
                except RULE_FAILURES as error:
                    yield (
                        node,
                        Refusal(node, f"The nodes around it are malformed or unproven: {error}."),
                    )


def _match(node: ir.Node, facts: Facts, masks: Masks) -> Block:
    if not facts.is_live(node):
        raise Refusal(node, "No output of the model depends on it.", is_attention=False)
    if kind(node) == "LogSoftmax":
        raise Refusal(node, "LogSoftmax gives no attention weights.", is_attention=False)
    if facts.opset < _OLDEST_OPSET:
        raise Refusal(
            node, f"The model's opset is {facts.opset}. Export it at {_OLDEST_OPSET} or later."
        )
    if kind(node) == "Softmax":
        return match_softmax(node, facts, masks)
    if is_ours(node):
        raise Refusal(node, "This tool emitted it. For other options, fuse the original model.")
    if kind(node) not in (STANDARD, MULTI_HEAD):
        raise Refusal(node, "Only Attention and MultiHeadAttention nodes are dispatched anew.")
    return match_operator(node, facts)


def _completed(block: Block, facts: Facts, masks: Masks) -> Block:
    for extend in (with_cache, with_fixed_cache, with_rotary, with_projection):
        block = extend(block, facts)
    shape = (block.batch, block.heads, block.queries, block.keys)
    has_cache = block.cache is not None or block.has_fixed_cache
    return dataclasses.replace(block, mask=masks.meaning(block.bias, shape, has_cache))
