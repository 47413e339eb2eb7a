"""Experts in a spelling that no rule knows. They stay, and the report says so."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.linear import gathers_matrices
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    data_results,
    element_inputs,
    kind,
    name_of,
    outputs_with_role,
    producers,
    readers,
)
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.analyses import Analyses

_BEFORE_A_PRODUCT = operators.REARRANGING | operators.CASTS | {"DynamicQuantizeLinear"}


def routers_without_a_rule(analyses: Analyses, seen: Collection[str]) -> Iterator[ir.Node]:
    """Yield one router of each layer, unless a rule has `seen` its last node, by name."""
    for graph, facts in analyses.facts.items():
        live = list(filter(facts.is_live, graph))
        routers = {node: _products_after(node, facts) for node in live if _chooses(node)}
        products = {each for found in routers.values() for each in found}
        if not products:
            continue
        covered = {_nearest(products, node) for node in live if name_of(node) in seen}
        for node, found in routers.items():
            if found and covered.isdisjoint(found):
                covered.update(found)
                yield node


def _chooses(node: ir.Node) -> bool:
    return bool(outputs_with_role(node, "choice"))


def _products_after(router: ir.Node, facts: Facts) -> list[ir.Node]:
    """Return the products that get their weights, or a varying number of rows, from a choice."""

    def indices_after(value: ir.Value) -> list[ir.Value]:
        results = (each for node in readers(value) for each in node.outputs)
        return [each for each in results if facts.dtype(each) not in PRECISIONS]

    indices = list(walk(outputs_with_role(router, "choice"), indices_after))
    coordinates = [each for each in indices if kind(each.producer()) == "NonZero"]
    picks = set(walk(coordinates, indices_after))
    gathered = [
        node.outputs[0]
        for value in indices
        for node in readers(value)
        if gathers_matrices(node, facts) or (value in picks and kind(node).startswith("Gather"))
    ]
    operands = walk(gathered, lambda value: data_results(value, _BEFORE_A_PRODUCT))
    return [node for each in operands for node in readers(each) if kind(node) in operators.PRODUCTS]


def _nearest(products: Collection[ir.Node], end: ir.Node) -> ir.Node | None:
    earlier = walk([end], lambda node: producers(element_inputs(node)))
    return next((node for node in earlier if node in products), None)
