"""Chains of Transposes and Reshapes, written with as few Transposes as they need."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import shape_slice
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, permutation, produced_by, readers
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, bypass
from onnx_sdpa_fuse.symbolic import sizes


def _undone_transpose(site: Site) -> Match | None:
    """This needs no sizes, so it also serves where those are known only at run time."""
    earlier = produced_by(operand(site.node), "Transpose")
    if earlier is None:
        return None
    rank = site.facts.rank(site.result)
    first, second = permutation(earlier, rank), permutation(site.node, rank)
    is_undone = [first[axis] for axis in second] == list(range(rank))
    return bypass("", site.result, operand(earlier)) if is_undone else None


def _shorter_chain(site: Site) -> Match | None:
    is_read = any(kind(node) not in operators.REARRANGING for node in readers(site.result))
    if not (is_read or site.result.is_graph_output()):
        return None
    traced = trace(site.result, site.facts)
    steps = [kind(value.producer()) for value in traced.passed[1:]]
    needed = 0 if traced.view.is_plain else 1
    if not operators.REARRANGING.issuperset(steps) or steps.count("Transpose") <= needed:
        return None
    return Match("", "", [site.result], lambda builder: [builder.view(traced.view)])


def _shape_of_unread(site: Site) -> Match | None:
    """A Shape would keep alive a chain of Transposes and Reshapes whose elements nothing reads."""
    source = operand(site.node)
    passed = trace(source, site.facts).passed[1:]
    if readers(source) or not passed:
        return None
    shape = shape_slice(site.node, site.facts)
    if any(symbol.source in passed for size in shape for symbol in sizes.symbols(size)):
        return None
    return Match("", "", [site.result], lambda builder: [builder.shape(shape)])


def _shape_of_transpose(site: Site) -> Match | None:
    """The same for sizes that only the Transpose's own result tells."""
    transpose = produced_by(operand(site.node), "Transpose")
    if transpose is None:
        return None
    order = permutation(transpose, site.facts.rank(operand(site.node)))
    axes = order[attribute(site.node, "start", 0) : attribute(site.node, "end")]

    def emit(builder: Builder) -> list[ir.Value]:
        whole = builder.op("Shape", operand(transpose))
        return [builder.op("Gather", whole, builder.shape(tuple(axes)))]

    return Match("", "", [site.result], emit)


RULES = [
    Rule("", ("Transpose",), _undone_transpose),
    Rule("", operators.REARRANGING, _shorter_chain),
]
SHAPE_RULES = [Rule("", ("Shape",), _shape_of_unread), Rule("", ("Shape",), _shape_of_transpose)]
