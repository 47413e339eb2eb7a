"""The one way through: facts, match, dispatch, and only then any change to the model."""

import logging
from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from . import opsets, prepare
from .block import Block, Refusal
from .dispatch import dispatch
from .emit.rewrite import rewrite
from .explain import explain
from .facts.infer import infer
from .facts.store import Facts
from .graphs import kind
from .match.search import search
from .options import Options
from .redispatch import check_improves
from .report import Report
from .routes import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Decision:
    facts: dict[ir.Graph, Facts]
    plans: list[Plan]
    report: Report


def report_on(model: ir.Model, options: Options) -> Report:
    prepare.check(model)
    if prepare.hides_attention(model):
        model = model.clone()
        prepare.expose(model)
    return _decide(model, options).report


def fuse(model: ir.Model, options: Options) -> tuple[Report, bool]:
    """Fuse in place. Returns the report, and whether the model changed."""
    prepare.check(model)
    is_exposed = prepare.hides_attention(model)
    if is_exposed:
        report = report_on(model, options)
        if not report.fused and not prepare.has_unrunnable_nodes(model):
            return report, False
        prepare.expose(model)
    decision = _decide(model, options)
    if decision.plans:
        opsets.raise_to(model, decision.report.opset_after)
        rewrite(model, decision.plans, decision.facts)
    logger.debug("%s", decision.report)
    return decision.report, is_exposed or bool(decision.plans)


def _decide(model: ir.Model, options: Options) -> _Decision:
    logger.info("Looking for attention")
    facts = infer(model)
    matches = list(search(facts))
    opset_objections = opsets.objections(model, facts)
    sharers = Counter(_mask_key(match) for _, match in matches if isinstance(match, Block))
    plans: list[Plan] = []
    refusals: list[tuple[ir.Node, Refusal]] = []
    for node, match in matches:
        try:
            if isinstance(match, Refusal):
                raise match
            plan = dispatch(
                match, options, opset_objections, shares_mask=sharers[_mask_key(match)] > 1
            )
            if kind(node) != "Softmax":
                check_improves(plan)
            plans.append(plan)
        except Refusal as refusal:
            refusals.append((node, refusal))
    needed = (route.target.opset(route.form) for plan in plans for route in plan.routes)
    opset = max(model.opset_imports.get("", 1), *needed, 1)
    return _Decision(facts, plans, explain(model, plans, refusals, opset, options))


def _mask_key(block: Block) -> object:
    return block.mask.switches or block.bias
