"""Choose the fastest exact routes for a block. docs/targets.md has the measurements behind this."""

import dataclasses

from . import forms, sizes
from .block import Block, Refusal
from .options import Device, Options
from .routes import Form, Plan, Route, Setting
from .targets.attention import Attention
from .targets.base import Target, is_aligned
from .targets.gqa import GroupQueryAttention
from .targets.mha import MultiHeadAttention
from .targets.packed import PackedAttention

PACKED = PackedAttention()
_MHA, _ATTENTION, _GQA = MultiHeadAttention(), Attention(), GroupQueryAttention()
# The first target with no objection and no drawback serves; else the first with no objection.
TARGETS: dict[Device, tuple[Target, ...]] = {
    "cuda": (_MHA, _ATTENTION, _GQA),
    "cpu": (_ATTENTION, _GQA, _MHA),
}
# Below this many scores for each head, a guard costs more than a bias does.
_FEWEST_GUARDED_SCORES = 128 * 128
# Packed and unpacked routes each hold the weights. This many take 8 MiB; a guard takes 64.
_MOST_WEIGHTS_HELD_TWICE = 4 * 2**20


def dispatch(
    block: Block, options: Options, opset_objections: dict[int, str], *, shares_mask: bool
) -> Plan:
    """`shares_mask`: whether other blocks would share the cost of this block's guard."""
    if options.strict_scale and (not block.has_default_scale or block.query_scales):
        scale = "known only at run time or per head" if block.query_scales else f"{block.scale:.6g}"
        raise Refusal(
            block.anchor, f"Its scale is {scale}, not 1/sqrt(d). Drop --strict-scale to fuse it."
        )
    is_static = all(isinstance(size, int) for size in (block.queries, block.keys))
    is_steady = options.lengths == "steady" or (options.lengths == "auto" and is_static)
    guards = options.guards and _guard_pays(block, options, is_steady, shares_mask)
    needs_gain = options.device == "cpu" and options.target == "auto"
    setting = Setting(options.device, is_steady, guards, shares_mask, needs_gain, opset_objections)
    every = TARGETS[options.device]
    targets = tuple(target for target in every if options.target in ("auto", target.name))

    routes = _shortcut_routes(block, setting, targets)
    if not routes or routes[-1].form.tests:
        # GroupQueryAttention takes no bias, so what its guard turns away needs another operator.
        routes += _general_routes(
            block, setting, every if routes and options.target == "gqa" else targets
        )
    if options.target == "auto":
        routes = _packed(block, setting, routes)
    return Plan(block, setting, tuple(routes), _passed_over(block, setting, routes[0], options))


def _guard_pays(block: Block, options: Options, is_steady: bool, shares_mask: bool) -> bool:
    """A guard costs a dozen small kernels and one wait for the device, once per run."""
    if options.device == "cpu" or options.target == "gqa" or block.cache or block.has_fixed_cache:
        return True
    scores = block.queries * block.keys
    if isinstance(scores, int) and scores < _FEWEST_GUARDED_SCORES:
        return False
    band = block.mask.band
    is_causal = block.mask.resembles == "causal" or (band is not None and band.offset is not None)
    has_fast_bias = is_steady and block.is_half and is_aligned(block.queries)
    return shares_mask or is_causal or not has_fast_bias


def _route(block: Block, form: Form, setting: Setting, targets: tuple[Target, ...]) -> Route | None:
    able = [target for target in targets if not objections(target, block, form, setting)]
    if not able:
        return None
    target = next((each for each in able if not each.drawbacks(block, form, setting)), able[0])
    form = dataclasses.replace(form, tests=form.tests + target.conditions(block, form))
    return Route(target, form, target.spelling(block, form, setting))


def objections(target: Target, block: Block, form: Form, setting: Setting) -> list[str]:
    found = target.objections(block, form, setting)
    if setting.needs_gain:
        found = found or target.drawbacks(block, form, setting)
    if not found and not setting.guards and (form.tests or target.conditions(block, form)):
        return ["it would need a guard"]
    return found


def _shortcut_routes(block: Block, setting: Setting, targets: tuple[Target, ...]) -> list[Route]:
    routes: list[Route] = []
    for choices in forms.shortcuts(block, setting):
        for choice in choices:
            found = [route for form in choice if (route := _route(block, form, setting, targets))]
            routes += [route for route in found if route not in routes]
            if found:
                break
        if routes and not routes[-1].form.tests:
            break
    return [
        route
        for at, route in enumerate(routes)
        if not any(_covers(each, route) for each in routes[at + 1 :])
    ]


def _covers(later: Route, earlier: Route) -> bool:
    """Whether `later` runs the same operator on the same operands whenever `earlier` would."""
    is_alike = (later.target, later.spelling) == (earlier.target, earlier.spelling)
    return is_alike and set(later.form.tests) <= set(earlier.form.tests)


def _general_routes(block: Block, setting: Setting, targets: tuple[Target, ...]) -> list[Route]:
    *special, last = (
        _route(block, form, setting, targets) for form in forms.general(block, setting)
    )
    if last is None:
        raise Refusal(block.anchor, _no_operator(block, setting, targets))
    return [*(route for route in special if route and route.spelling != last.spelling), last]


def _no_operator(block: Block, setting: Setting, targets: tuple[Target, ...]) -> str:
    best = next((choices[0][0] for choices in forms.shortcuts(block, setting)), Form(bias=True))
    clauses = []
    for target in targets:
        found = objections(target, block, best, setting)
        found = found or objections(target, block, Form(bias=True), setting)
        clauses.append(f"{target.operator}: {'; '.join(found)}.")
    return " ".join(["No operator can serve it.", *clauses])


def _packed(block: Block, setting: Setting, routes: list[Route]) -> list[Route]:
    """Pack the routes of MultiHeadAttention. Any other route then projects for itself."""
    packs = [
        isinstance(route.target, MultiHeadAttention)
        and not PACKED.objections(block, route.form, setting)
        for route in routes
    ]
    if block.projection is None or not any(packs):
        return routes
    weights = sum(sizes.product(each.shape) for each in block.projection.weights)
    if not (all(packs) or sizes.at_most(weights, _MOST_WEIGHTS_HELD_TWICE)):
        return routes
    return [
        Route(PACKED, route.form, PACKED.spelling(block, route.form, setting))
        if is_packed
        else Route(route.target, route.form, dataclasses.replace(route.spelling, projects=True))
        for route, is_packed in zip(routes, packs, strict=True)
    ]


def _passed_over(
    block: Block, setting: Setting, first: Route, options: Options
) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for target in (PACKED, *TARGETS[options.device]):
        if target is not first.target:
            reasons = objections(target, block, first.form, setting)
            reasons = reasons or target.drawbacks(block, first.form, setting)
            default = "it is no faster" if options.target == "auto" else "another was asked for"
            found[target.operator] = reasons or [default]
    return found
