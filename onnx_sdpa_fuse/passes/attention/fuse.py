"""The attention pass: match each block, plan its routes, and propose their nodes."""

import functools
import logging
from collections import Counter

import onnx_ir as ir

from onnx_sdpa_fuse.backends.releases import WINDOW
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.passes.attention import findings, shared_names
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.emit.plans import emit_plans
from onnx_sdpa_fuse.passes.attention.plan.dispatch import dispatch
from onnx_sdpa_fuse.passes.attention.routes import Plan
from onnx_sdpa_fuse.passes.attention.search import search
from onnx_sdpa_fuse.passes.attention.targets.registry import target_of
from onnx_sdpa_fuse.passes.base import Proposal, Refusal, Survey, unproven

logger = logging.getLogger(__name__)


def fuse_attention(survey: Survey) -> Proposal:
    logger.info("Looking for attention")
    plans, refusals = _decide(survey)
    routes = [(plan, route) for plan in plans for route in plan.routes]
    return Proposal(
        findings=[
            *(each for plan in plans for each in findings.of_plan(plan, survey.options)),
            *shared_names.warnings(survey, [plan.block for plan in plans]),
            *(findings.of_refusal(node, refusal) for node, refusal in refusals),
        ],
        emit=functools.partial(emit_plans, survey, plans) if plans else None,
        opset=max((target_of(route).opset(route.form) for _, route in routes), default=1),
        features=frozenset(WINDOW for _, route in routes if route.form.window),
    )


def _decide(survey: Survey) -> tuple[list[Plan], list[tuple[ir.Node, Refusal]]]:
    matches = list(search(survey.model, survey.facts))
    found = (block for _, match in matches if isinstance(match, list) for block in match)
    sharers = Counter(map(_mask_key, found))
    plans: list[Plan] = []
    refusals: list[tuple[ir.Node, Refusal]] = []
    for node, match in matches:
        try:
            if isinstance(match, Refusal):
                raise match
            plans += [
                dispatch(block, survey, shares_mask=sharers[_mask_key(block)] > 1)
                for block in match
            ]
        except Refusal as refusal:
            refusals.append((node, refusal))
        except UnprovenError as error:
            refusals.append((node, unproven(node, error)))
    return plans, refusals


def _mask_key(block: Block) -> object:
    return block.mask.token_masks or block.bias
