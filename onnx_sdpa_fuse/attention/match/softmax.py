"""One Softmax, walked outward to a `Block`."""

import math

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block, NotAttention
from onnx_sdpa_fuse.attention.match import fills, precision, score_rules, weight_rules
from onnx_sdpa_fuse.attention.match.geometry import find_geometry
from onnx_sdpa_fuse.attention.match.hiding import find_hiding
from onnx_sdpa_fuse.attention.match.paths import (
    Link,
    check_private,
    paths_from_products,
    paths_to_products,
)
from onnx_sdpa_fuse.attention.match.scores import Scores, refuse
from onnx_sdpa_fuse.attention.match.surroundings import lies_between_products
from onnx_sdpa_fuse.attention.results import find_results
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Scale, Tensor
from onnx_sdpa_fuse.facts.contraction import has_stored_operand
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label, optional_input
from onnx_sdpa_fuse.graph.refusals import Refusal, unproven
from onnx_sdpa_fuse.symbolic import sizes


def match_softmax(softmax: ir.Node, facts: Facts, masks: Masks) -> list[Block]:
    """One block for each product that reads the weights."""
    try:
        before = sorted(paths_from_products(softmax, facts), key=lambda p: _has_weights(p, facts))
        after = paths_to_products(softmax)
    except NotAttention as refusal:
        raise _reconsidered(refusal, softmax, facts) from None
    try:
        return _match_any(before, after, facts, masks)
    except NotAttention as refusal:
        ends = (before[0][0].source.producer(), after[0][-1].node)
        mixing = next((each for each in ends if each and has_stored_operand(each, facts)), None)
        if mixing is None:
            raise
        raise _reconsidered(refusal, softmax, facts, mixing) from None


def _reconsidered(
    refusal: NotAttention, softmax: ir.Node, facts: Facts, stop: ir.Node | None = None
) -> Refusal:
    """Talking heads, quantised weights or a split cache are attention, but no kernel's."""
    if not lies_between_products(softmax, facts):
        return refusal
    stop = stop or refusal.node
    if stop is softmax:
        return Refusal(stop, "It lies between two products, in a form that no kernel offers.")
    return Refusal(stop, f"{label(stop)} changes the scores or weights in a way no kernel offers.")


def _match_any(
    before: list[list[Link]], after: list[list[Link]], facts: Facts, masks: Masks
) -> list[Block]:
    """Where several products are summed, one is the scores and the others are a bias."""
    siblings = [link for path in after for link in path]
    refusals: list[Refusal] = []
    for path in before:
        try:
            first = _match_path(path, after[0], siblings, facts, masks)
            return [
                first,
                *(_match_sibling(path, each, siblings, facts, masks) for each in after[1:]),
            ]
        except Refusal as refusal:
            refusals.append(refusal)
        except UnprovenError as error:
            refusals.append(unproven(path[-1].node, error))
    raise refusals[0]


def _match_sibling(
    before: list[Link], after: list[Link], siblings: list[Link], facts: Facts, masks: Masks
) -> Block:
    try:
        return _match_path(before, after, siblings, facts, masks)
    except Refusal as refusal:
        reason = (
            f"{label(after[-1].node)} also reads the weights, and fast kernels never form them."
        )
        raise Refusal(after[-1].node, reason) from refusal


def _has_weights(path: list[Link], facts: Facts) -> bool:
    product = path[0].source.producer()
    return product is not None and has_stored_operand(product, facts)


def _match_path(
    before: list[Link], after: list[Link], siblings: list[Link], facts: Facts, masks: Masks
) -> Block:
    links = before + after
    geometry = find_geometry(links, before[-1], facts)
    scores = Scores(facts, masks, geometry, links, geometry.factor)
    _check_is_attention(scores, before[-1].node)
    check_private(links, siblings)
    for link in before:
        score_rules.apply(scores, link)
    scores.hiding = find_hiding(scores, before[-1].node)
    for link in after[:-1]:
        weight_rules.apply(scores, link)
    if scores.is_sink_attached:
        raise refuse(links[-1], "gives a value to a score that has no key")
    block = _assemble(scores, before[-1].node)
    _check_sizes_are_outside(block, links)
    return block


def _check_is_attention(scores: Scores, softmax: ir.Node) -> None:
    fixed = scores.facts.constants
    _, key, value = (traced.passed[0] for traced in scores.geometry.traced)
    if key in fixed and (value in fixed or len(scores.facts.shape(key)) == 2):
        reason = "Its keys are stored weights, as in a classifier or an expert router."
        raise NotAttention(softmax, reason)
    for link in (Link(scores.links[0].source.producer() or softmax, key), scores.links[-1]):
        if kind(link.node) == "Gemm" and optional_input(link.node, 2) is not None:
            raise refuse(link, "adds a third input to its product")


def _assemble(scores: Scores, softmax: ir.Node) -> Block:
    geometry, facts, last = scores.geometry, scores.facts, scores.links[-1]
    dtype, first = precision.fused_type(scores), scores.links[0].source.producer()
    assert first is not None
    query, key, value = map(Tensor, geometry.operands, (each.dtype for each in geometry.traced))
    scale = scores.outer * (1 if scores.inner is None else scores.inner)
    if not math.isfinite(scale) or (scores.inner is not None and scores.outer == 0):
        raise Refusal(softmax, f"The scores are scaled by {scale:g}.")
    if not 1e-30 < scale < 1e30:
        # Operators refuse, or misread, a scale that is zero or negative.
        scores.query_scales.append(Scale(scale))
        scale = 1.0
    output = Tensor(geometry.output, facts.dtype(last.source) or dtype)
    results = find_results(last.result, output, facts)
    is_default = precision.is_default_scale(scale, query.view.shape[3], query.dtype)
    bias, twins = fills.as_added(scores, dtype)
    return Block(
        node=softmax,
        dtype=dtype,
        query=query,
        key=key,
        value=value,
        results=results,
        scale=scale,
        has_default_scale=is_default,
        query_scales=tuple(scores.query_scales),
        cap=None if scores.inner is None else abs(scores.outer),
        bias=bias,
        hiding=scores.hiding,
        twins=twins,
        sink=scores.sink,
        zeroes_empty_rows=scores.zeroes_empty_rows,
        second_mask=scores.second_mask,
        query_scale_bound=precision.query_scale_bound(scores) or 1.0,
        has_wide_scores=facts.dtype(scores.links[0].source) != dtype,
        path=(first, *(link.node for link in scores.links)),
        bypassed=(
            *(value for traced in geometry.traced for value in traced.passed),
            *(link.source for link in scores.links),
            *(result.value for result in results),
        ),
    )


def _check_sizes_are_outside(block: Block, links: list[Link]) -> None:
    """A size that can only be read off the scores would need them computed after all."""
    inner = {link.result for link in links}
    views = (block.query.view, block.key.view, block.value.view, block.results[0].tensor.view)
    for size in (size for view in views for size in view.shape):
        for symbol in sizes.symbols(size):
            if symbol.source in inner and (node := symbol.source.producer()):
                raise Refusal(node, f"The shape that {label(node)} gives the scores is unproven.")
