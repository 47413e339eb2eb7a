"""Find the layers in which real tokens may move to the front of their rows.

Any padding is then right padding, which key lengths hide. Left padding under a causal mask then
needs no mask at all.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.graph.queries import graph_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.dispatch import dispatch
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.symbolic.views import base_value
from onnx_sdpa_fuse.tokens.padding_readers import check_padding_is_unread
from onnx_sdpa_fuse.tokens.region import TokenRegion, find_region


def sortable_regions(plans: list[Plan], analyses: Analyses) -> list[tuple[TokenRegion, list[Plan]]]:
    """Return each region, with new plans for its blocks."""
    groups: dict[object, list[Plan]] = defaultdict(list)
    for plan in plans:
        if _gains(plan, analyses):
            groups[plan.block.mask.padding, plan.block.ignores_order].append(plan)
    found: list[tuple[TokenRegion, list[Plan]]] = []
    for group in (each for each in groups.values() if len(each) > 1):
        try:
            region = _region(group, analyses)
        except Refusal:
            continue
        anew = [
            dispatch(e.block, analyses, mask_readers=e.context.mask_readers, sorts_tokens=True)
            for e in group
        ]
        is_apart = all(region.nodes.keys().isdisjoint(other.nodes) for other, _ in found)
        is_private = region.strides_of.keys().isdisjoint(_read_by_others(plans, region))
        if is_apart and is_private and _move_together(anew, region):
            found.append((region, anew))
    return found


def _gains(plan: Plan, analyses: Analyses) -> bool:
    block, forms = plan.block, [route.form for route in plan.routes]
    if block.ignores_order:
        return any(form.lengths for form in forms)
    # Left padding sees no key, and only in 16 bits need such a row not match the original.
    is_allowed = (
        analyses.options.fast and plan.context.device.chooses_kernels and block.precision.is_narrow
    )
    return is_allowed and block.ignores_shifts and any(form.causal for form in forms)


def _region(group: list[Plan], analyses: Analyses) -> TokenRegion:
    first = group[0].block
    region = find_region([plan.block for plan in group], analyses.facts[graph_of(first.node)])
    if first.ignores_shifts and first.mask.padding is not None:
        check_padding_is_unread(region, first.mask.padding, analyses.blocks)
    return region


def _read_by_others(plans: list[Plan], region: TokenRegion) -> Iterator[ir.Value]:
    """Another block's new nodes might read a moved value, past the nodes that move it back."""
    for block in (plan.block for plan in plans if plan.block not in region.blocks):
        yield from block.bypassed
        yield from (base_value(layer.source) for layer in block.projections)
        yield from map(base_value, block.unrotated)


def _move_together(plans: list[Plan], region: TokenRegion) -> bool:
    """Whether each block expects moved tokens in the same runs, and then reads only those."""
    conditions = {tuple(route.form.conditions for route in plan.routes) for plan in plans}
    rotating = (plan for plan in plans if any(e.changes.folds_rotary for e in plan.routes))
    return len(conditions) == 1 and all(region.holds_feeders(plan.block) for plan in rotating)
