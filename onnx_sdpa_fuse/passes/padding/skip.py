"""The pass: find the regions whose padding nothing needs, and propose to drop it."""

from collections import defaultdict
from collections.abc import Iterator

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import Kernel, exceeds_the_grid, is_aligned
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, kind, label, name_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import FLOAT, FLOAT16
from onnx_sdpa_fuse.passes.padding.unpadding import Unpadding, emit_unpadding, has_plain_rows
from onnx_sdpa_fuse.report.data import Declined, Finding, Rewrite, RouteReport
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.routes.findings import fused_block
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.tokens.padding_readers import check_padding_is_unread
from onnx_sdpa_fuse.tokens.region import TokenRegion, find_region

_TITLE = "skipped padding"


def skip_padding(analyses: Analyses) -> Proposal:
    findings: list[Finding] = []
    unpaddings: list[Unpadding] = []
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
        findings += _findings(unpadding, analyses)
    if not groups:
        findings.append(_nothing_to_skip(analyses))

    def emit(edit: Edit) -> None:
        for unpadding in unpaddings:
            emit_unpadding(unpadding, analyses, edit)

    return Proposal(findings, emit if unpaddings else None)


def _groups(analyses: Analyses) -> list[list[Block]]:
    """Self-attention in which each real token sees a real key and no padded one, by its mask."""
    found: dict[object, list[Block]] = defaultdict(list)
    for block in analyses.blocks:
        mask = block.bare_mask
        is_self = block.queries == block.keys and not (block.cache or block.has_fixed_cache)
        if mask.padding is not None and is_self:
            found[mask.padding, block.node.graph].append(block)
    return list(found.values())


def _nothing_to_skip(analyses: Analyses) -> Finding:
    for block in analyses.blocks:
        if block.bias:
            reason = "It is not self-attention whose mask is proven to hide each padded key."
            return Declined(_TITLE, name_of(block.node), name_of(block.node), reason)
    return "No attention that is written out has a padding mask, so --skip-padding changes nothing."


def _unpadding(group: list[Block], analyses: Analyses, earlier: list[Unpadding]) -> Unpadding:
    region = find_region(group, analyses.facts[graph_of(group[0].node)])
    unpadding = Unpadding(
        region, [block for block in group if _runs_unpadded(block, region, analyses)]
    )
    for other in earlier:
        if not region.nodes.keys().isdisjoint(other.region.nodes):
            raise Refusal(group[0].node, "Its layers are also those of blocks with another mask.")
    _check_sizes(unpadding)
    check_padding_is_unread(region, unpadding.padding, analyses.blocks)
    return unpadding


def _runs_unpadded(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    """Whether the block can take real tokens only. Others get their padding back."""
    if not analyses.backend.has(operators.PACKED_MULTI_HEAD) or analyses.options.target != "auto":
        return False
    has_extras = block.cap or block.is_grouped or block.query_scales or block.second_mask
    if has_extras or not block.ignores_order or exceeds_the_grid(block.batch):
        return False
    has_usual_heads = block.head_size == block.value_size and is_aligned(block.head_size)
    # A T4 has a kernel that ignores any other scale.
    is_usual = block.has_default_scale and has_usual_heads and block.dtype in (FLOAT, FLOAT16)
    return is_usual and has_plain_rows(block, region)


def _check_sizes(unpadding: Unpadding) -> None:
    """The original sizes must stay known, and no node may depend on a size being 1."""
    region, values = unpadding.region, unpadding.values
    for value in values:
        node = value.producer()
        sources = {
            each.source for size in region.facts.shape(value) for each in sizes.symbols(size)
        }
        if node and (
            not sources.isdisjoint(values)
            or (kind(node) == "Squeeze" and not region.facts.axes(node))
        ):
            raise Refusal(node, f"The shape that {label(node)} gives is unproven.")


def _findings(unpadding: Unpadding, analyses: Analyses) -> Iterator[Finding]:
    yield Rewrite(_TITLE, name_of(unpadding.region.blocks[0].node), "")
    for block in unpadding.unpadded:
        kernels = (
            Kernel.of("flash", "flash")
            if block.is_half
            else Kernel.of("memory-efficient", "memory-efficient")
        )
        route = RouteReport(
            "always",
            operators.PACKED_MULTI_HEAD,
            "real tokens only",
            *kernels[:2],
            "",
            kernels.turing,
        )
        yield fused_block(block, (route,), {})
    yield (
        "Outputs at padded positions are finite, and otherwise meaningless. So is whatever is"
        " pooled from the first token of a left-padded row."
    )
    if unpadding.unpadded:
        yield "The result runs only on CUDA. For the CPU, make it with --device cpu."
