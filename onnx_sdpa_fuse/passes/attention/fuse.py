"""The attention pass: match each block, plan its routes, and propose their nodes."""

import functools
import logging
from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.releases import FULL_MULTI_HEAD, HEAD_NORMS, WINDOW
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph.refusals import Refusal, unproven
from onnx_sdpa_fuse.passes.attention.emit import emit_plans
from onnx_sdpa_fuse.passes.attention.sorting import sortable_regions
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.routes import findings
from onnx_sdpa_fuse.routes.dispatch import dispatch
from onnx_sdpa_fuse.routes.plan import Plan, Route
from onnx_sdpa_fuse.routes.targets.registry import target_of

logger = logging.getLogger(__name__)


def fuse_attention(analyses: Analyses) -> Proposal:
    logger.info("Looking for attention")
    plans, refusals = _decide(analyses)
    regions = sortable_regions(plans, analyses)
    resorted = {plan.block: plan for _, group in regions for plan in group}
    plans = [resorted.get(plan.block, plan) for plan in plans]
    routes = [route for plan in plans for route in plan.routes]
    return Proposal(
        findings=[
            *(each for plan in plans for each in findings.of_plan(plan, analyses.options)),
            *(findings.of_refusal(node, refusal) for node, refusal in refusals),
        ],
        emit=functools.partial(emit_plans, analyses, plans, [each for each, _ in regions])
        if plans
        else None,
        opset=max((target_of(route).opset(route.form) for route in routes), default=1),
        features=frozenset(each for route in routes for each in _features(route, analyses)),
    )


def _features(route: Route, analyses: Analyses) -> Iterator[str]:
    if route.form.window:
        yield WINDOW
    if route.changes.folds_rotary:
        yield HEAD_NORMS
    if route.operator == operators.MULTI_HEAD and analyses.backend.has_feature(FULL_MULTI_HEAD):
        yield FULL_MULTI_HEAD


def _decide(analyses: Analyses) -> tuple[list[Plan], list[tuple[ir.Node, Refusal]]]:
    mask_readers = Counter(map(_mask_key, analyses.blocks))
    plans: list[Plan] = []
    refusals: list[tuple[ir.Node, Refusal]] = []
    for node, match in analyses.matches:
        try:
            if isinstance(match, Refusal):
                raise match
            plans += [
                dispatch(block, analyses, mask_readers=mask_readers[_mask_key(block)])
                for block in match
            ]
        except Refusal as refusal:
            refusals.append((node, refusal))
        except UnprovenError as error:
            refusals.append((node, unproven(node, error)))
    return plans, refusals


def _mask_key(block: Block) -> object:
    return block.mask.token_masks or block.bias
