"""Nodes that change nothing, or that compute again what an earlier node has."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import is_ours, kind, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT, HALF_TYPES
from onnx_sdpa_fuse.passes.rules import ANY, Match, Rule, Site, bypass
from onnx_sdpa_fuse.symbolic.views import View

_TITLE = "idle node"
_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0}


def _idle_cast(site: Site) -> Match | None:
    """Also a cast to a wider float and back, and a CastLike, which becomes a Cast."""
    facts, source = site.facts, operand(site.node)
    dtype, widening = facts.dtype(site.result), produced_by(source, *traits.CASTS)
    if dtype is None:
        return None
    if widening and facts.dtype(source) == FLOAT and facts.dtype(operand(widening)) in HALF_TYPES:
        source = operand(widening) if facts.dtype(operand(widening)) == dtype else source
    if facts.dtype(source) == dtype:
        return bypass(_TITLE, site.result, source)
    if kind(site.node) == "CastLike":
        return Match("", "Cast", [site.result], lambda builder: [builder.cast(source, dtype)])
    return None


def _idle_layout(site: Site) -> Match | None:
    """A chain of Reshapes, Transposes and the like that ends as it began."""
    facts, passed = site.facts, trace(site.result, site.facts, cuts="all").passed
    whole = View.of(None, facts.shape(site.result)).axes
    if any(map(_is_made_by_us, passed[1:])):
        return None
    for value in passed[:-1]:
        if facts.shape(value) != facts.shape(site.result):
            continue
        view = trace(site.result, facts, cuts="all", stop=value).view
        is_whole = view.base is facts.original(value)
        if is_whole and view.axes == whole and not site.result.is_graph_output():
            return bypass(_TITLE, site.result, value)
    return None


def _idle_arithmetic(site: Site) -> Match | None:
    facts, (first, second) = site.facts, operands(site.node)
    orders = [(first, second), *[(second, first)] * (kind(site.node) in ("Mul", "Add"))]
    for value, other in orders:
        is_neutral = facts.number(other) == _NEUTRAL[kind(site.node)]
        if is_neutral and facts.shape(value) == facts.shape(site.result):
            return bypass(_TITLE, site.result, value)
    return None


def _idle_pad(site: Site) -> Match | None:
    is_idle = not any(site.facts.sizes(operand(site.node, 1)))
    return bypass(_TITLE, site.result, operand(site.node)) if is_idle else None


def _repeated(site: Site) -> Match | None:
    """Such as a mask that each layer builds anew."""
    facts, outputs = site.facts, site.node.outputs
    is_size = facts.raw(site.result).data is not None
    first = facts.original(site.result)
    if first is site.result or is_size or site.result.is_graph_output() or _is_made_by_us(first):
        return None
    return Match("repeated node", "", outputs, lambda builder: list(map(facts.original, outputs)))


def _is_made_by_us(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and is_ours(node)


CASTS: dict[str, list[Rule]] = {name: [_idle_cast] for name in traits.CASTS}
RULES: dict[str, list[Rule]] = {
    **CASTS,
    **{name: [_idle_layout] for name in traits.REARRANGING | {"Expand", "Slice", "Dropout"}},
    **{name: [_idle_arithmetic] for name in _NEUTRAL},
    "Pad": [_idle_pad],
    ANY: [_repeated],
}
