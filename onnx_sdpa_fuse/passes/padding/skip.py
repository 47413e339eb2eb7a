"""The pass: find the regions whose padding nothing needs, and propose to drop it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import attends_to_own_tokens, result_values
from onnx_sdpa_fuse.graph.edit import Edit, remove_unused
from onnx_sdpa_fuse.graph.queries import graph_of, kind, label, name_of
from onnx_sdpa_fuse.graph.refusals import Refusal, blaming
from onnx_sdpa_fuse.passes.padding.forms import form_of
from onnx_sdpa_fuse.passes.padding.unpadding import Unpadding, emit_unpadding
from onnx_sdpa_fuse.report.data import Declined, Finding, NoEffect, Rewrite, RouteReport
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.routes.findings import fused_block, of_fills
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.tokens.heads import find_heads, spoil_outputs
from onnx_sdpa_fuse.tokens.padding_readers import check_padding_is_unread
from onnx_sdpa_fuse.tokens.pair_biases import pair_bias_nodes
from onnx_sdpa_fuse.tokens.region import find_region

_TITLE = "skipped padding"


def skip_padding(analyses: Analyses) -> Proposal:
    findings: list[Finding] = []
    unpaddings: list[Unpadding] = []
    analyses = analyses.assuming_fills_hide()
    groups = _groups(analyses)
    for group in groups:
        try:
            unpadding = _unpadding(group, analyses, unpaddings)
        except Refusal as refusal:
            findings.append(
                Declined(_TITLE, name_of(group[0].node), name_of(refusal.node), refusal.reason)
            )
            continue
        unpaddings.append(unpadding)
        findings += _findings(unpadding)
    if not groups:
        findings.append(_nothing_to_skip(analyses))

    def emit(edit: Edit) -> None:
        heads = []
        for unpadding in unpaddings:
            real = emit_unpadding(unpadding, analyses, edit)
            heads += [(head, real.is_padding) for head in unpadding.heads]
        spoil_outputs(heads, analyses.main_facts, edit)
        # onnxruntime runs the nodes that no output needs too, and they expect the padding.
        dead = [e for e in analyses.model.graph if not analyses.main_facts.is_live(e)]
        edit.afterwards(lambda _: remove_unused(v for node in dead for v in node.outputs))

    opsets = (form.opset for each in unpaddings for form in each.unpadded.values())
    return Proposal(findings, emit if unpaddings else None, max(opsets, default=1))


def _groups(analyses: Analyses) -> list[list[Block]]:
    """Self-attention in which each real token sees a real key and no padded one, by its mask."""
    found: dict[object, list[Block]] = defaultdict(list)
    results = result_values(analyses.blocks)
    for block in analyses.blocks:
        facts = analyses.facts[graph_of(block.node)]
        if block.has_padded_tokens and attends_to_own_tokens(block, results, facts):
            found[block.bare_mask.hidden_keys, block.node.graph].append(block)
    return list(found.values())


def _nothing_to_skip(analyses: Analyses) -> Finding:
    for block in analyses.blocks:
        if block.bias:
            reason = "It is not self-attention whose mask is proven to hide each padded key."
            return Declined(_TITLE, name_of(block.node), name_of(block.node), reason)
    if any(kind(node) in operators.ATTENTIONS for node, _ in analyses.matches):
        return "Its attention is fused already, so --skip-padding changes nothing. Use the export."
    return NoEffect("No attention has a padding mask, so --skip-padding changes nothing.")


def _unpadding(group: list[Block], analyses: Analyses, earlier: list[Unpadding]) -> Unpadding:
    facts, pair_biases = analyses.facts[graph_of(group[0].node)], set()
    for block in group:
        with blaming(block.node):
            pair_biases |= pair_bias_nodes(block, facts)
    region = find_region(group, facts, pair_biases=pair_biases)
    forms = {block: form for block in group if (form := form_of(block, region, analyses))}
    unpadding = Unpadding(region, forms)
    for other in earlier:
        if not region.nodes.keys().isdisjoint(other.region.nodes):
            raise Refusal(group[0].node, "Its layers are also those of blocks with another mask.")
    _check_sizes(unpadding)
    heads = check_padding_is_unread(region, unpadding.padding, analyses.blocks)
    return dataclasses.replace(unpadding, heads=find_heads(heads, region, analyses.model))


def _check_sizes(unpadding: Unpadding) -> None:
    """The original sizes must stay known, and no node may depend on a size being 1."""
    facts, changed = unpadding.region.facts, {*unpadding.values, *unpadding.measured}

    def is_known(value: ir.Value) -> bool:
        if not facts.has_shape(value) or facts.dtype(value) is None:
            return False
        symbols = (each for size in facts.shape(value) for each in sizes.symbols(size))
        return changed.isdisjoint(each.source for each in symbols)

    for value in (*unpadding.values, *unpadding.measured):
        node = value.producer()
        assert node is not None
        if not is_known(value) or (kind(node) == "Squeeze" and not facts.axes(node)):
            raise Refusal(node, f"The shape that {label(node)} gives is unproven.")


def _findings(unpadding: Unpadding) -> Iterator[Finding]:
    yield Rewrite(_TITLE, name_of(unpadding.region.blocks[0].node), "")
    for block in unpadding.region.blocks:
        yield from of_fills(block)
    for block, form in unpadding.unpadded.items():
        if form.kernel is not None:
            hopper, ampere, turing, _ = form.kernel(block)
            route = RouteReport(
                "always", form.needs, "real tokens only", hopper, ampere, "", turing
            )
            yield fused_block(block, (route,), {})
    yield "Outputs at padded positions are finite, and otherwise meaningless."
    for output in (each for head in unpadding.heads for each in head.outputs):
        yield f"'{output.name}' is NaN where it would be pooled from a padded position."
