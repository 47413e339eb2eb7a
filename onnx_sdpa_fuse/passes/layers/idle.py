"""Nodes that change nothing, or that compute again what an earlier node has."""

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.idle import idle_source
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.graph.earlier_runs import is_fence
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, producers
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, bypass
from onnx_sdpa_fuse.symbolic.views import View

_TITLE = "idle node"
_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0}


def _idle_cast_or_pad(site: Site) -> Match | None:
    """Also takes a cast to a wider float and back, and turns a CastLike into a Cast."""
    source, dtype = operand(site.node), site.facts.dtype(site.result)
    if (earlier := idle_source(site.node, site.facts)) is not None:
        return bypass(_TITLE, site.result, earlier)
    if kind(site.node) == "CastLike" and dtype is not None:
        return Match("", "Cast", [site.result], lambda builder: [builder.cast(source, dtype)])
    return None


def _idle_layout(site: Site) -> Match | None:
    """A chain of Reshapes, Transposes and the like that ends as it began."""
    facts, passed = site.facts, trace(site.result, site.facts, cuts="all").passed
    whole = View.of(None, facts.shape(site.result)).axes
    if any(map(is_fence, producers(passed[1:]))):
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
    orders = [(first, second)]
    if kind(site.node) in ("Mul", "Add"):
        orders.append((second, first))
    for value, other in orders:
        is_neutral = facts.number(other) == _NEUTRAL[kind(site.node)]
        if is_neutral and facts.shape(value) == facts.shape(site.result):
            return bypass(_TITLE, site.result, value)
    return None


def _repeated(site: Site) -> Match | None:
    """Such as a mask that each layer builds anew."""
    facts, outputs = site.facts, site.node.outputs
    is_size = facts.raw(site.result).data is not None
    first = facts.original(site.result)
    if (
        first is site.result
        or is_size
        or site.result.is_graph_output()
        or is_fence(first.producer())
    ):
        return None
    return Match("repeated node", "", outputs, lambda builder: list(map(facts.original, outputs)))


# Nearly every node is not idle, so these have no title under which to report a near miss.
CAST_RULE = Rule("", operators.CASTS, _idle_cast_or_pad)
RULES = [
    CAST_RULE,
    Rule("", ("Pad",), _idle_cast_or_pad),
    Rule("", operators.REARRANGING | {"Expand", "Slice", "Dropout"}, _idle_layout),
    Rule("", _NEUTRAL, _idle_arithmetic),
    Rule("", None, _repeated),
]
