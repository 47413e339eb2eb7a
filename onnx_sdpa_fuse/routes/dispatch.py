"""Choose the fastest exact routes for a block."""

import dataclasses

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.releases import SOFT_CAP
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.options import TargetName
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes import chunks, mask_forms, parts
from onnx_sdpa_fuse.routes.context import check_can_be_fused, context_of
from onnx_sdpa_fuse.routes.flash_limits import (
    check_flash_gains,
    has_too_many_keys,
    with_one_row_written_out,
)
from onnx_sdpa_fuse.routes.plan import Context, MaskForm, Plan, Route
from onnx_sdpa_fuse.routes.redispatch import check_improves
from onnx_sdpa_fuse.routes.targets.base import Target
from onnx_sdpa_fuse.routes.targets.registry import TARGETS, target_of
from onnx_sdpa_fuse.symbolic import sizes

# A route that projects holds the weights again. Over all layers, this many take 96 MiB.
_MOST_WEIGHTS_HELD_TWICE = 48 * 2**20


def dispatch(
    block: Block, analyses: Analyses, *, mask_readers: int, sorts_tokens: bool = False
) -> Plan:
    """Return the plan for `block`, or raise a `Refusal`. `Context` explains the keywords."""
    options, backend = analyses.options, analyses.backend
    check_can_be_fused(block, options)
    _check_device_serves(block, analyses)
    context = context_of(block, analyses, mask_readers=mask_readers, sorts_tokens=sorts_tokens)
    every = tuple(TARGETS[operator] for operator in backend.device.attention)
    routes = _routes(block, context, every, options.target)
    if _holds_large_weights_twice(block, routes, mask_readers):
        plain = tuple(target for target in every if not target.projects)
        routes = _routes(block, context, plain, options.target)
    if options.target == "auto":
        routes = with_one_row_written_out(block, context, routes)
    plan = Plan(
        block, context, tuple(routes), _passed_over(block, context, routes[0], options.target)
    )
    fits = parts.operands_fit(block, routes[0], backend.device)
    if fits is not None and fits.never_holds:
        raise Refusal(block.node, f"It would be right only if {fits.meaning}.")
    if kind(block.node) != "Softmax":
        check_improves(plan)
    return plan


def dispatch_to(
    operator: str, block: Block, form: MaskForm, analyses: Analyses, *, is_steady: bool
) -> Plan:
    """Return the plan with one given route, or raise a `Refusal`. The host may have to run it."""
    check_can_be_fused(block, analyses.options)
    _check_device_serves(block, analyses)
    target, backend = TARGETS[operator], analyses.backend
    context = dataclasses.replace(context_of(block, analyses, mask_readers=1), is_steady=is_steady)
    opset = max(context.opset, target.opset(form))
    general = backend.objection(operator, block.dtype, opset)
    is_stranded = general and backend.on_the_host.objection(operator, block.dtype, opset)
    for objection in [general] if is_stranded else target.objections(block, form, context):
        raise Refusal(block.node, f"{operator} cannot serve it: {objection}.")
    return Plan(block, context, (Route(operator, form, target.changes(block, form, context)),))


def _check_device_serves(block: Block, analyses: Analyses) -> None:
    backend, where = analyses.backend, analyses.backend.device.title
    if not backend.device.attention:
        target = analyses.options.target
        raise Refusal(block.node, f"The target {target} has no kernel on {where}.")
    if block.cap is not None and not backend.has_feature(SOFT_CAP):
        raise Refusal(block.node, f"No attention operator on {where} applies a soft cap.")
    check_flash_gains(block, backend.device)


def _routes(
    block: Block, context: Context, every: tuple[Target, ...], wanted: TargetName
) -> list[Route]:
    targets = tuple(target for target in every if wanted in ("auto", target.name))
    routes = _fast_routes(block, context, targets)
    if not routes or routes[-1].form.conditions:
        # GroupQueryAttention takes no bias, so what its guard turns away needs another operator.
        if routes and wanted == "gqa":
            targets = tuple(target for target in every if not target.projects)
        routes += _general_routes(block, context, targets)
    return routes


def _route(
    block: Block, form: MaskForm, context: Context, targets: tuple[Target, ...]
) -> Route | None:
    """The first target with no objection and no drawback; else the first with no objection.

    One that saves the nodes before it goes ahead of both.
    """
    block = chunks.as_chunks(block, form)
    able = [target for target in targets if not _objections(target, block, form, context)]
    if not able:
        return None
    target = next((each for each in able if not _drawbacks(each, block, form, context)), able[0])
    if taker := next((e for e in able if e.gains_from_feeders(block, form, context)), None):
        target, form = taker, dataclasses.replace(form, takes_feeders=True)
    form = dataclasses.replace(form, conditions=form.conditions + target.conditions(block, form))
    return Route(target.operator, form, target.changes(block, form, context))


def _drawbacks(target: Target, block: Block, form: MaskForm, context: Context) -> list[str]:
    general = context.backend.drawback(target.operator, block.dtype)
    return [*filter(None, [general]), *target.drawbacks(block, form, context)]


def _objections(target: Target, block: Block, form: MaskForm, context: Context) -> list[str]:
    opset = max(context.opset, target.opset(form))
    general = context.backend.objection(target.operator, block.dtype, opset)
    found = [*filter(None, [general]), *target.objections(block, form, context)]
    is_long = has_too_many_keys(block, block.precision, context.device)
    if is_long and not found and not target.changes(block, form, context).widens:
        return ["it would sum so many keys in 16 bits"]
    if context.needs_gain:
        found = found or _drawbacks(target, block, form, context)
    if not found and not context.guards and (form.conditions or target.conditions(block, form)):
        return ["it would need a guard"]
    return found


def _fast_routes(block: Block, context: Context, targets: tuple[Target, ...]) -> list[Route]:
    routes: list[Route] = []
    for fast in mask_forms.fast_forms(block, context):
        for forms in (fast.forms, fast.fallbacks):
            found = [route for form in forms if (route := _route(block, form, context, targets))]
            routes += [route for route in found if route not in routes]
            if found:
                break
        if routes and not routes[-1].form.conditions:
            break
    return [
        route
        for at, route in enumerate(routes)
        if not any(_makes_needless(each, route) for each in routes[at + 1 :])
    ]


def _makes_needless(later: Route, earlier: Route) -> bool:
    """Whether `later` runs the same operator on the same operands whenever `earlier` would.

    For example, a window that holds for any length makes a causal flag for short ones needless.
    """
    is_alike = (later.operator, later.changes) == (earlier.operator, earlier.changes)
    return is_alike and set(later.form.conditions) <= set(earlier.form.conditions)


def _general_routes(block: Block, context: Context, targets: tuple[Target, ...]) -> list[Route]:
    *special, last = (
        _route(block, form, context, targets) for form in mask_forms.general(block, context)
    )
    if last is None:
        raise Refusal(block.node, _no_operator(block, context, targets))
    differing = (e for e in special if e and (e.changes != last.changes or last.form.in_parts))
    return [*differing, last]


def _no_operator(block: Block, context: Context, targets: tuple[Target, ...]) -> str:
    fast_forms = mask_forms.fast_forms(block, context)
    best = next((each.forms[0] for each in fast_forms), MaskForm(bias=True))
    clauses = []
    for target in targets:
        found = _objections(target, block, best, context)
        found = found or _objections(target, block, MaskForm(bias=True), context)
        clauses += [] if target.projects else [f"{target.operator}: {'; '.join(found)}."]
    return " ".join(["No operator can serve it.", *clauses])


def _holds_large_weights_twice(block: Block, routes: list[Route], mask_readers: int) -> bool:
    if len({target_of(route).projects for route in routes}) == 1:
        return False
    weights = sum(sizes.product(layer.weights.shape) for layer in block.projections)
    return not sizes.at_most(weights * mask_readers, _MOST_WEIGHTS_HELD_TWICE)


def _passed_over(
    block: Block, context: Context, first: Route, wanted: TargetName
) -> dict[str, list[str]]:
    block = chunks.as_chunks(block, first.form)
    default = "it is no faster" if wanted == "auto" else "another was asked for"
    return {
        target.operator: _objections(target, block, first.form, context)
        or _drawbacks(target, block, first.form, context)
        or [default]
        for target in map(TARGETS.__getitem__, context.backend.device.attention)
        if target.operator != first.operator
    }
