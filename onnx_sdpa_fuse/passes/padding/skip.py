"""The pass: find the stacks whose padding nothing needs, and propose to drop it."""

from collections import defaultdict
from collections.abc import Iterator

from onnx_sdpa_fuse.backends.kernels import Kernel, is_aligned
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, kind, label, name_of
from onnx_sdpa_fuse.graph.tensors import FLOAT, FLOAT16
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.findings import fused_block
from onnx_sdpa_fuse.passes.attention.search import blocks
from onnx_sdpa_fuse.passes.attention.tokens.stack import TokenStack, find_stack
from onnx_sdpa_fuse.passes.base import Proposal, Refusal, Survey
from onnx_sdpa_fuse.passes.padding.packing import Packing, emit_packing, has_plain_rows
from onnx_sdpa_fuse.passes.padding.readers import check_padding_is_unread
from onnx_sdpa_fuse.report.data import Declined, Finding, Rewrite, RouteReport
from onnx_sdpa_fuse.symbolic import sizes

_TITLE = "skipped padding"


def skip_padding(survey: Survey) -> Proposal:
    findings: list[Finding] = []
    packings: list[Packing] = []
    groups = _groups(survey)
    for group in groups:
        try:
            packing = _packing(group, survey, packings)
        except Refusal as refusal:
            findings.append(
                Declined(_TITLE, name_of(group[0].anchor), name_of(refusal.node), refusal.reason)
            )
            continue
        packings.append(packing)
        findings += _findings(packing, survey)
    if not groups:
        findings.append(_nothing_to_skip(survey))

    def emit(edit: Edit) -> None:
        for packing in packings:
            emit_packing(packing, survey, edit)

    return Proposal(findings, emit if packings else None)


def _groups(survey: Survey) -> list[list[Block]]:
    """Self-attention in which each real token sees a real key and no padded one, by its mask."""
    found: dict[object, list[Block]] = defaultdict(list)
    for block in blocks(survey):
        mask = block.hard_mask
        is_self = block.queries == block.keys and not (block.cache or block.has_fixed_cache)
        if mask.padding is not None and is_self:
            found[mask.padding, block.anchor.graph].append(block)
    return list(found.values())


def _nothing_to_skip(survey: Survey) -> Finding:
    for block in blocks(survey):
        if block.bias:
            reason = "It is not self-attention whose mask is proven to hide each padded key."
            return Declined(_TITLE, name_of(block.anchor), name_of(block.anchor), reason)
    return "No attention that is written out has a padding mask, so --skip-padding changes nothing."


def _packing(group: list[Block], survey: Survey, earlier: list[Packing]) -> Packing:
    stack = find_stack(group, survey.facts[graph_of(group[0].anchor)])
    packing = Packing(stack, [block for block in group if _runs_packed(block, stack, survey)])
    for other in earlier:
        if not stack.nodes.keys().isdisjoint(other.stack.nodes):
            raise Refusal(group[0].anchor, "Its layers are also those of blocks with another mask.")
    _check_sizes(packing)
    check_padding_is_unread(packing, blocks(survey))
    return packing


def _runs_packed(block: Block, stack: TokenStack, survey: Survey) -> bool:
    """Other blocks get their padding back, and are fused as usual."""
    backend = survey.backend
    is_able = (
        backend.has_own_memory
        and backend.has(traits.PACKED_MULTI_HEAD)
        and survey.options.target == "auto"
    )
    is_plain = block.ignores_order and not (block.cap or block.is_grouped or block.query_scales)
    # A T4 has a kernel that ignores any other scale.
    is_usual = (
        block.has_default_scale
        and block.head_size == block.value_size
        and is_aligned(block.head_size)
    )
    if (
        not (is_able and is_plain and is_usual and block.dtype in (FLOAT, FLOAT16))
        or block.second_mask
    ):
        return False
    return has_plain_rows(block, stack)


def _check_sizes(packing: Packing) -> None:
    """The original sizes must stay known, and no node may depend on a size being 1."""
    stack, values = packing.stack, packing.values
    for value in values:
        node = value.producer()
        sources = {each.source for size in stack.facts.shape(value) for each in sizes.symbols(size)}
        if node and (
            not sources.isdisjoint(values)
            or (kind(node) == "Squeeze" and not stack.facts.axes(node))
        ):
            raise Refusal(node, f"The shape that {label(node)} gives is unproven.")


def _findings(packing: Packing, survey: Survey) -> Iterator[Finding]:
    yield Rewrite(_TITLE, name_of(packing.stack.blocks[0].anchor), "")
    for block in packing.packed:
        kernels = (
            Kernel.of("flash", "flash")
            if block.is_half
            else Kernel.of("memory-efficient", "memory-efficient")
        )
        route = RouteReport(
            "always", traits.PACKED_MULTI_HEAD, "real tokens only", *kernels[:2], "", kernels.turing
        )
        yield fused_block(block, (route,), {})
    yield (
        "Outputs at padded positions are finite, and otherwise meaningless. So is whatever is"
        " pooled from the first token of a left-padded row."
    )
    if packing.packed:
        yield "The result runs only on CUDA. For the CPU, make it with --device cpu."
