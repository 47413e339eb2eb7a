"""The attention pass: match each block, plan its routes, and propose their nodes."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.backends.releases import FULL_MULTI_HEAD, WINDOW
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import graph_of
from onnx_sdpa_fuse.passes.attention import findings, shared_names
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.emit.plans import emit_plans
from onnx_sdpa_fuse.passes.attention.plan.dispatch import dispatch
from onnx_sdpa_fuse.passes.attention.routes import Plan, Route
from onnx_sdpa_fuse.passes.attention.search import blocks, matches
from onnx_sdpa_fuse.passes.attention.targets.registry import target_of
from onnx_sdpa_fuse.passes.attention.tokens.stack import TokenStack, find_stack
from onnx_sdpa_fuse.passes.base import Proposal, Refusal, Survey, unproven
from onnx_sdpa_fuse.symbolic.views import base_value

logger = logging.getLogger(__name__)


def fuse_attention(survey: Survey) -> Proposal:
    logger.info("Looking for attention")
    sharers = Counter(map(_mask_key, blocks(survey)))
    plans, refusals = _decide(survey, sharers)
    stacks = list(_sortable_stacks(plans, survey, sharers))
    resorted = {plan.block: plan for _, group in stacks for plan in group}
    plans = [resorted.get(plan.block, plan) for plan in plans]
    routes = [route for plan in plans for route in plan.routes]
    return Proposal(
        findings=[
            *(each for plan in plans for each in findings.of_plan(plan, survey.options)),
            *shared_names.warnings(survey, [plan.block for plan in plans]),
            *(findings.of_refusal(node, refusal) for node, refusal in refusals),
        ],
        emit=functools.partial(emit_plans, survey, plans, [each for each, _ in stacks])
        if plans
        else None,
        opset=max((target_of(route).opset(route.form) for route in routes), default=1),
        features=frozenset(each for route in routes for each in _features(route, survey)),
    )


def _features(route: Route, survey: Survey) -> Iterator[str]:
    if route.form.window:
        yield WINDOW
    if route.operator == traits.MULTI_HEAD and survey.backend.has(FULL_MULTI_HEAD):
        yield FULL_MULTI_HEAD


def _decide(
    survey: Survey, sharers: Counter[object]
) -> tuple[list[Plan], list[tuple[ir.Node, Refusal]]]:
    plans: list[Plan] = []
    refusals: list[tuple[ir.Node, Refusal]] = []
    for node, match in matches(survey):
        try:
            if isinstance(match, Refusal):
                raise match
            plans += [dispatch(block, survey, sharers=sharers[_mask_key(block)]) for block in match]
        except Refusal as refusal:
            refusals.append((node, refusal))
        except UnprovenError as error:
            refusals.append((node, unproven(node, error)))
    return plans, refusals


def _mask_key(block: Block) -> object:
    return block.mask.token_masks or block.bias


def _sortable_stacks(
    plans: list[Plan], survey: Survey, sharers: Counter[object]
) -> Iterator[tuple[TokenStack, list[Plan]]]:
    """Stacks in which any padding can become right padding, and the plans that count on that."""
    groups: dict[object, list[Block]] = defaultdict(list)
    for plan in plans:
        if plan.block.ignores_order and any(route.form.lengths for route in plan.routes):
            groups[plan.block.mask.padding].append(plan.block)
    for group in (each for each in groups.values() if len(each) > 1):
        try:
            stack = find_stack(group, survey.facts[graph_of(group[0].anchor)])
        except Refusal:
            continue
        count = sharers[_mask_key(group[0])]
        anew = [dispatch(block, survey, sharers=count, sorts_tokens=True) for block in group]
        conditions = {tuple(route.form.conditions for route in plan.routes) for plan in anew}
        # Another block's new nodes might read a moved value, past the nodes that move it back.
        read = (v for plan in plans if plan.block not in group for v in plan.block.bypassed)
        sources = (
            base_value(e.source)
            for plan in plans
            if plan.block not in group
            for e in plan.block.layers
        )
        if len(conditions) == 1 and stack.places.keys().isdisjoint((*read, *sources)):
            yield stack, anew
