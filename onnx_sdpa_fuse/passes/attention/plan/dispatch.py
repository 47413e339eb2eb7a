"""Choose the fastest exact routes for a block."""

import dataclasses

from onnx_sdpa_fuse.backends.kernels import LARGEST_GRID, is_aligned
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.graph.traits import STANDARD_ATTENTION
from onnx_sdpa_fuse.options import TargetName
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.plan import chunks, mask_forms
from onnx_sdpa_fuse.passes.attention.plan.redispatch import check_improves
from onnx_sdpa_fuse.passes.attention.routes import Context, MaskForm, Plan, Route
from onnx_sdpa_fuse.passes.attention.targets.base import Target
from onnx_sdpa_fuse.passes.attention.targets.registry import TARGETS, target_of
from onnx_sdpa_fuse.passes.base import Refusal, Survey
from onnx_sdpa_fuse.symbolic import sizes

# Below this many scores for each head, a guard costs more than a bias does.
_FEWEST_GUARDED_SCORES = 128 * 128
# Packed and unpacked routes each hold the weights. In a whole stack, this many take 96 MiB.
_MOST_WEIGHTS_HELD_TWICE = 48 * 2**20


def dispatch(block: Block, survey: Survey, *, sharers: int, sorts_tokens: bool = False) -> Plan:
    """The arguments are those of `Context`."""
    options, backend = survey.options, survey.backend
    if options.strict_scale:
        check_default_scale(block)
    _check_fits_the_grid(block)
    context = context_of(block, survey, sharers=sharers, sorts_tokens=sorts_tokens)
    every = tuple(TARGETS[operator] for operator in backend.operators)
    routes = _routes(block, context, every, options.target)
    if _holds_large_weights_twice(block, routes, sharers):
        unpacked = tuple(target for target in every if not target.packs_projections)
        routes = _routes(block, context, unpacked, options.target)
    plan = Plan(
        block, context, tuple(routes), _passed_over(block, context, routes[0], options.target)
    )
    if kind(block.anchor) != "Softmax":
        check_improves(plan)
    return plan


def context_of(
    block: Block, survey: Survey, *, sharers: int, sorts_tokens: bool = False
) -> Context:
    options, backend = survey.options, survey.backend
    is_static = all(isinstance(size, int) for size in (block.queries, block.keys))
    is_steady = options.lengths == "steady" or (options.lengths == "auto" and is_static)
    return Context(
        backend=backend,
        is_steady=is_steady,
        guards=options.guards
        and backend.is_onnxruntime
        and _guard_pays(block, survey, is_steady, sharers > 1),
        sharers=sharers,
        sorts_tokens=sorts_tokens,
        cuts_launches=options.layers and backend.picks_kernels and backend.has(STANDARD_ATTENTION),
        needs_gain=not backend.always_gains and options.target == "auto",
        opset=survey.opset,
        opset_objection=survey.opset_objection,
    )


def check_default_scale(block: Block) -> None:
    if not block.has_default_scale or block.query_scales:
        scale = "known only at run time or per head" if block.query_scales else f"{block.scale:.6g}"
        raise Refusal(
            block.anchor, f"Its scale is {scale}, not 1/sqrt(d). Drop --strict-scale to fuse it."
        )


def _check_fits_the_grid(block: Block) -> None:
    """The result must run on CUDA, whatever device it is tuned for."""
    if sizes.at_most(LARGEST_GRID + 1, block.batch):
        reason = f"Its batch of {block.batch} is above the {LARGEST_GRID:,} that CUDA kernels take."
        raise Refusal(block.anchor, reason)


def _guard_pays(block: Block, survey: Survey, is_steady: bool, shares_mask: bool) -> bool:
    """On a device, a guard costs a dozen small kernels and one wait, once per run."""
    if survey.options.target == "gqa":
        return True
    if not survey.backend.has_own_memory:
        return not shares_mask  # The CPU would hold the weights of a stack twice.
    if block.cache or block.has_fixed_cache:
        return True
    scores = block.queries * block.keys
    if isinstance(scores, int) and scores < _FEWEST_GUARDED_SCORES:
        return False
    band = block.mask.band
    is_causal = block.mask.resembles == "causal" or (band is not None and band.offset is not None)
    has_fast_bias = is_steady and block.is_half and is_aligned(block.queries)
    return shares_mask or is_causal or not has_fast_bias


def _routes(
    block: Block, context: Context, every: tuple[Target, ...], wanted: TargetName
) -> list[Route]:
    targets = tuple(target for target in every if wanted in ("auto", target.name))
    routes = _shortcut_routes(block, context, targets)
    if not routes or routes[-1].form.conditions:
        # GroupQueryAttention takes no bias, so what its guard turns away needs another operator.
        if routes and wanted == "gqa":
            targets = tuple(target for target in every if not target.packs_projections)
        routes += _general_routes(block, context, targets)
    return routes


def _route(
    block: Block, form: MaskForm, context: Context, targets: tuple[Target, ...]
) -> Route | None:
    """The first target with no objection and no drawback; else the first with no objection."""
    block = chunks.served(block, form)
    able = [target for target in targets if not _objections(target, block, form, context)]
    if not able:
        return None
    target = next((each for each in able if not _drawbacks(each, block, form, context)), able[0])
    form = dataclasses.replace(form, conditions=form.conditions + target.conditions(block, form))
    return Route(target.operator, form, target.changes(block, form, context))


def _drawbacks(target: Target, block: Block, form: MaskForm, context: Context) -> list[str]:
    found = context.backend.drawbacks(target.operator, block.dtype)
    return found + target.drawbacks(block, form, context)


def _objections(target: Target, block: Block, form: MaskForm, context: Context) -> list[str]:
    found = context.backend.objections(target.operator, block.dtype)
    found += target.objections(block, form, context)
    if form.takes_supplies and target.operator != traits.GROUP_QUERY:
        found.append("it does not rotate, or take query, key and value in one tensor")
    if context.needs_gain:
        found = found or _drawbacks(target, block, form, context)
    if not found and not context.guards and (form.conditions or target.conditions(block, form)):
        return ["it would need a guard"]
    return found


def _shortcut_routes(block: Block, context: Context, targets: tuple[Target, ...]) -> list[Route]:
    routes: list[Route] = []
    for shortcut in mask_forms.shortcuts(block, context):
        for forms in (shortcut.forms, shortcut.stand_ins):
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
        raise Refusal(block.anchor, _no_operator(block, context, targets))
    return [*(route for route in special if route and route.changes != last.changes), last]


def _no_operator(block: Block, context: Context, targets: tuple[Target, ...]) -> str:
    shortcuts = mask_forms.shortcuts(block, context)
    forms = (each.forms[0] for each in shortcuts if not each.forms[0].takes_supplies)
    best = next(forms, MaskForm(bias=True))
    clauses = []
    for target in targets:
        found = _objections(target, block, best, context)
        found = found or _objections(target, block, MaskForm(bias=True), context)
        clauses += [] if target.packs_projections else [f"{target.operator}: {'; '.join(found)}."]
    return " ".join(["No operator can serve it.", *clauses])


def _holds_large_weights_twice(block: Block, routes: list[Route], sharers: int) -> bool:
    if len({target_of(route).packs_projections for route in routes}) == 1:
        return False
    weights = sum(sizes.product(layer.weights.shape) for layer in block.layers)
    return not sizes.at_most(weights * sharers, _MOST_WEIGHTS_HELD_TWICE)


def _passed_over(
    block: Block, context: Context, first: Route, wanted: TargetName
) -> dict[str, list[str]]:
    block = chunks.served(block, first.form)
    default = "it is no faster" if wanted == "auto" else "another was asked for"
    return {
        target.operator: _objections(target, block, first.form, context)
        or _drawbacks(target, block, first.form, context)
        or [default]
        for target in map(TARGETS.__getitem__, context.backend.operators)
        if target.operator != first.operator
    }
