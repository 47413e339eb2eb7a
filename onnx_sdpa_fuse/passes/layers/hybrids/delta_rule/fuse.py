"""The pass: find each gated delta rule, prove it, and propose its node or say why it stays."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    input_with_role,
    is_new,
    kind,
    name_of,
    operand,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.operators import DELTA_NET, RMS_NORMS
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.emission import Node, emit, node_for
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.proof import TOKEN_INPUTS, prove
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.region import (
    Region,
    decay_behind,
    region_after,
)
from onnx_sdpa_fuse.passes.layers.norms import norm_operator
from onnx_sdpa_fuse.report.data import Finding, FusedBlock, LeftLayer, Unfused
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import Found, Match, Site, proposal_of


def fuse_delta_rules(analyses: Analyses) -> Proposal:
    if not any(kind(node) == "Exp" for node in analyses.nodes):
        return Proposal()
    matches: list[tuple[ir.Node, Match]] = []
    findings: list[Finding] = []
    accepts_more = False
    for graph, facts in analyses.facts.items():
        order = list(graph)
        for exp, region in _regions(order, facts):
            site = Site(exp, facts, analyses)
            try:
                node = node_for(prove(region, order, facts), site)
            except UnprovenError as error:
                findings += _left(exp, region, error)
                continue
            matches.append((exp, _match(node, region, site)))
            findings += _longer_inputs(node)
            accepts_more = accepts_more or not isinstance(node.rule.length, int)
    proposal = proposal_of(analyses, Found(matches, []), only_prepares=False)
    return dataclasses.replace(proposal, findings=findings, accepts_more=accepts_more)


def _regions(order: Sequence[ir.Node], facts: Facts) -> Iterator[tuple[ir.Node, Region]]:
    """Yield each region with its first Exp."""
    seen: set[ir.Node] = set()
    decays: set[ir.Value] = set()
    for exp in (node for node in order if kind(node) == "Exp" and facts.is_live(node)):
        if exp in seen or exp.outputs[0] in facts.constants:
            continue
        if (decay := decay_behind(operand(exp), facts)) in decays:
            continue
        decays.add(decay)
        try:
            region = region_after(decay, order, facts)
        except UnprovenError:
            continue  # Without shapes, it cannot be told from any other Exp.
        if region is not None and exp in region.nodes and seen.isdisjoint(region.nodes):
            seen.update(region.nodes)
            yield exp, region


def _left(exp: ir.Node, region: Region, error: UnprovenError) -> Iterator[Finding]:
    """A Softmax that is written out has an Exp too, but far fewer inputs."""
    name = name_of(exp)
    if region.subtracts and len(region.others) >= TOKEN_INPUTS:
        reason = f"It looks like a gated delta rule, but {error.reason}."
        yield Unfused(name, name, reason, is_attention=True)
    elif len(region.others) >= TOKEN_INPUTS - 1:
        reason = "it is not the gated delta rule, and no other recurrence has a rule here."
        yield LeftLayer("decaying state", name, name, reason)


def _match(node: Node, region: Region, site: Site) -> Match:
    norm = norm_operator(site, is_centred=False)
    assert norm is not None, "onnxruntime always has one"
    return Match(
        "",
        DELTA_NET,
        node.replaced,
        functools.partial(emit, node=node, norm=norm[0], facts=site.facts),
        absorbed=[value for each in region.nodes for value in each.outputs],
        opset=norm[1],
        declared=(DELTA_NET, *RMS_NORMS),
    )


def report_delta_rules(analyses: Analyses) -> Proposal:
    """Report the new nodes as blocks, once a conversion to float16 has settled their types."""
    nodes = (node for node in analyses.nodes if kind(node) == DELTA_NET and is_new(node))
    return Proposal([_block(node, analyses.facts[graph_of(node)]) for node in nodes])


def _block(node: ir.Node, facts: Facts) -> FusedBlock:
    (*_, key_heads, key_size), (*_, heads, size) = (facts.shape(operand(node, at)) for at in (1, 2))
    assert isinstance(key_heads, int) and isinstance(key_size, int)
    assert isinstance(heads, int) and isinstance(size, int)
    scale, has_state = attribute(node, "scale"), input_with_role(node, "past_state") is not None
    return FusedBlock(
        name=name_of(node),
        output=node.outputs[0].name or "",
        dtype=(facts.dtype(operand(node)) or FLOAT).numpy().name,
        heads=heads,
        kv_heads=key_heads,
        head_size=key_size,
        value_head_size=size,
        scale=scale,
        default_scale=math.isclose(scale, key_size**-0.5, rel_tol=1e-3),
        scale_on_query=False,
        mask="causal",
        features=("delta rule", "state") if has_state else ("delta rule",),
        operator=node.op_type,
        routes=(),
        objections={},
    )


def _longer_inputs(node: Node) -> Iterator[str]:
    padding = node.rule.padding
    if padding is not None and not isinstance(padding.length, int):
        yield (
            f"The export unrolled its delta rule for {padding.lengths[0]} to {padding.lengths[-1]}"
            " new tokens. On other lengths it fails, or leaves out the later tokens. The result"
            " follows the rule at every length."
        )
