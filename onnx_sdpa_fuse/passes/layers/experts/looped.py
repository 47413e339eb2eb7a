"""The loop over experts of older exports: each adds its term to a running sum.

A term has a row for each token that has chosen the expert, or else for every token:

    y += Scatter(zeros, token, expert(Gather(x, token)) * Gather(w, [token, slot]))
    y += expert(x) * ScatterElements(zeros, choices, w)[:, expert]
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import is_linear_result
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import data_sources, kind, operand, operands, produced_by, readers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.layers.experts.choices import check_are_distinct, routing_behind
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Mixture, Network, Routing
from onnx_sdpa_fuse.passes.layers.experts.networks import network_behind
from onnx_sdpa_fuse.passes.layers.experts.picks import Picks
from onnx_sdpa_fuse.passes.layers.experts.rows import (
    column_behind,
    count,
    either_way,
    is_filled_with,
    maker,
    origin,
    reduction_of,
)
from onnx_sdpa_fuse.passes.layers.experts.stored import layer_of_one_expert
from onnx_sdpa_fuse.symbolic.views import base_value

_SCATTERS = ("ScatterElements", "ScatterND")
ENDS = ("Add", *_SCATTERS)


class _Term(NamedTuple):
    """What looks like the weighted result of one expert."""

    results: ir.Value
    weights: ir.Value
    scatter: ir.Node | None = None  # With the NonZero that gave its indices.
    found: ir.Node | None = None


class _Expert(NamedTuple):
    number: int
    network: Network
    tokens: ir.Value
    routing: Routing


def mixture_at(node: ir.Node, facts: Facts) -> Mixture | None:
    result = node.outputs[0]
    if not _is_link(node, facts) or any(_is_link(each, facts) for each in readers(result)):
        return None
    terms, sums, added = _unrolled(result, facts)
    experts = sorted((_expert(term, len(terms), facts) for term in terms), key=lambda e: e.number)
    first = experts[0]
    if len({(each.tokens, each.routing) for each in experts}) != 1:
        raise UnprovenError("its experts differ in their tokens or their router")
    if [each.number for each in experts] != list(range(first.routing.experts)):
        raise UnprovenError("it does not run each expert once")
    check_are_distinct(first.routing, facts)
    networks = [each.network for each in experts]
    return Mixture(first.tokens, first.routing, networks, added=added, absorbed=sums)


def _is_link(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` adds the term of an expert to something of the same shape."""
    if kind(node) in _SCATTERS:
        return _term(node.outputs[0], facts) is not None
    if kind(node) != "Add" or not all(map(facts.has_shape, operands(node))):
        return False
    is_even = len({facts.shape(each) for each in operands(node)}) == 1
    return is_even and any(_term(each, facts) for each in operands(node))


def _term(value: ir.Value, facts: Facts) -> _Term | None:
    scatter = maker(value, facts, *_SCATTERS)
    product = maker(operand(scatter, 2) if scatter else value, facts, "Mul")
    for results, weights in either_way(product):
        if not is_linear_result(origin(results, facts), facts):
            continue
        if scatter is None:
            return _Term(results, weights) if _is_column_of_scatter(weights, facts) else None
        sources = walk([operand(scatter, 1)], lambda each: data_sources(each, operators.COPYING))
        for found in filter(None, (produced_by(each, "NonZero") for each in sources)):
            return _Term(results, weights, scatter, found)
    return None


def _is_column_of_scatter(value: ir.Value, facts: Facts) -> bool:
    cut = maker(value, facts, *operators.CUTS)
    sources = walk([operand(cut)] if cut else [], lambda v: data_sources(v, operators.REARRANGING))
    return any(maker(each, facts, "ScatterElements") for each in sources)


def _unrolled(result: ir.Value, facts: Facts) -> tuple[list[_Term], list[ir.Value], list[ir.Value]]:
    """Return the terms of a sum, its partial sums, and what else it adds."""
    terms: list[_Term] = []
    sums, added, pending = [], [], [result]
    while pending:
        value = pending.pop()
        if term := _term(value, facts):
            terms.append(term)
            if term.scatter is not None:
                sums.append(term.scatter.outputs[0])
                pending.append(_kept_by(term.scatter, facts))
        elif (node := maker(value, facts, "Add")) and _is_link(node, facts):
            if node.outputs[0] in sums:
                raise UnprovenError("it does not run each expert once")
            sums.append(node.outputs[0])
            pending += operands(node)
        elif not is_filled_with(0, value, facts):
            added.append(value)
    return terms, sums, added


def _kept_by(scatter: ir.Node, facts: Facts) -> ir.Value:
    """Return what `scatter` adds its rows to. As no token is picked twice, it may replace 0."""
    target, reduction = operand(scatter), reduction_of(scatter)
    if reduction != "add" and not (reduction == "none" and is_filled_with(0, target, facts)):
        raise UnprovenError("an expert's results are not added to those of the others")
    return target


def _expert(term: _Term, experts: int, facts: Facts) -> _Expert:
    network = network_behind(term.results, lambda value: layer_of_one_expert(value, facts), facts)
    *rows, width = facts.shape(term.results)
    if width != network.width or facts.shape(term.weights) != (*rows, 1):
        raise UnprovenError("it does not weigh each expert's result as a whole")
    if term.scatter is None or term.found is None:
        number, routing = _column_of_weights(term.weights, facts)
        return _Expert(number, network, origin(network.source, facts), routing)
    picks = Picks(term.found, facts)
    picks.check_writes_own_tokens(term.scatter, network.width)
    tokens, row = picks.read_from(network.source, network.width)
    if row != picks.token or count(tokens, facts) != picks.tokens * network.width:
        raise UnprovenError("an expert reads other rows than those that have chosen it")
    routing = _routing(term.weights, picks, experts, facts)
    return _Expert(picks.expert, network, origin(tokens, facts), routing)


def _routing(picked: ir.Value, picks: Picks, experts: int, facts: Facts) -> Routing:
    """Each pick reads its weight by its slot, or else from a table with one for each expert."""
    weights, place = picks.read_from(picked, 1)
    routing = Routing(picks.choices, origin(weights, facts), picks.tokens, picks.chosen, experts)
    if _is_column_of_scatter(weights, facts):
        expert, spread = _column_of_weights(weights, facts)
        is_own = (expert, place) == (picks.expert, picks.token)
    elif maker(weights, facts, "ScatterElements"):
        spread = routing_behind(weights, facts)
        is_own = place == picks.token * experts + picks.expert
    else:
        spread, is_own = routing, place == picks.token * picks.chosen + picks.slot
        is_own = is_own and count(weights, facts) == picks.tokens * picks.chosen
    if not is_own or spread != routing._replace(weights=spread.weights):
        raise UnprovenError("its weights are not those of the chosen experts")
    return spread


def _column_of_weights(weights: ir.Value, facts: Facts) -> tuple[int, Routing]:
    """Return the expert for which `weights` has that of every token, and the routing of all."""
    column = column_behind(weights, facts)
    if column is None or not column.table.is_plain:
        raise UnprovenError("it has no weight for each token and expert")
    routing = routing_behind(base_value(column.table), facts)
    if column.table.shape[-1] != routing.experts:
        raise UnprovenError("it has no weight for each token and expert")
    return column.at, routing
