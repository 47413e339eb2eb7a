"""Tests over whole tensors that exporters write in types on which CUDA crawls."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, operand, produced_by, readers, settings_of
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INDEX_TYPES
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes

_TITLE = "slow reduction"


def _count_of_flags(site: Site) -> Match | None:
    """`any(flags)` as a sum or maximum of integers. In float32 it is just as sure to be above 0."""
    facts, cast = site.facts, produced_by(operand(site.node), "Cast")
    dtype = facts.dtype(site.result)
    if cast is None or facts.dtype(operand(cast)) != BOOL or dtype not in INDEX_TYPES:
        return None
    is_tested = all(_tests_for_zero(node, site.result, facts) for node in readers(site.result))
    if kind(site.node) == "ReduceSum" and (site.result.is_graph_output() or not is_tested):
        return None
    has_flags = sizes.at_most(1, sizes.product(facts.shape(operand(cast))))
    if sizes.product(facts.shape(site.result)) != 1 or not has_flags:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        total = builder.op(site.node.op_type, builder.cast(operand(cast), FLOAT), keepdims=0)
        total = builder.op("Min", total, builder.constant(1))
        return [builder.reshape(builder.cast(total, dtype), (), facts.shape(site.result))]

    return Match(_TITLE, site.node.op_type, [site.result], emit)


def _tests_for_zero(node: ir.Node, count: ir.Value, facts: Facts) -> bool:
    if kind(node) == "Cast":
        return facts.dtype(node.outputs[0]) == BOOL
    is_comparison = kind(node) in ("Greater", "Equal") and operand(node) is count
    return is_comparison and facts.number(operand(node, 1)) == 0


def _infinity_in_float64(site: Site) -> Match | None:
    cast = produced_by(operand(site.node), "Cast")
    source = operand(cast) if cast else None
    if source is None or site.facts.dtype(operand(site.node)) != ir.DataType.DOUBLE:
        return None
    if site.facts.dtype(source) not in PRECISIONS:
        return None
    signs = settings_of(site.node)
    return Match(
        _TITLE, "IsInf", [site.result], lambda b: [b.op("IsInf", b.cast(source, FLOAT), **signs)]
    )


RULES = [
    Rule(_TITLE, ("ReduceSum", "ReduceMax", "ReduceMin"), _count_of_flags),
    Rule(_TITLE, ("IsInf",), _infinity_in_float64),
]
