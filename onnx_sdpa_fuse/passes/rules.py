"""Passes made of small rules, each of which looks at one node and what leads up to it."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.idioms import Bindings, Idiom
from onnx_sdpa_fuse.graph.queries import graph_of, is_ours, kind, name_of
from onnx_sdpa_fuse.passes.base import Pass, Proposal, Survey, release
from onnx_sdpa_fuse.report.data import Rewrite
from onnx_sdpa_fuse.symbolic import sizes


@dataclass(frozen=True)
class Match:
    """`emit` builds a new value for each of `values`."""

    title: str  # Empty for what is not worth a line in the report.
    operator: str  # The new node that matters, for the report; empty if there is none.
    values: Sequence[ir.Value]
    emit: Callable[[Builder], Sequence[ir.Value]]
    # The original values that it makes needless. No other match of the pass may replace them.
    absorbed: Sequence[ir.Value] = ()
    opset: int = 1
    # Inputs of other nodes that get a value of their own.
    inputs: Mapping[tuple[ir.Node, int], Callable[[Builder], ir.Value]] = field(
        default_factory=dict
    )


class Site(NamedTuple):
    """Where a rule looks."""

    node: ir.Node
    facts: Facts
    survey: Survey

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    def allows_opset(self, opset: int) -> bool:
        return not self.survey.opset_objection(opset)

    def matches(self, idiom: Idiom) -> Iterator[Bindings]:
        return idiom.matches(self.survey.model, self.result)


# A rule returns None for a node that is none of its business, or raises `UnprovenError`.
Rule: TypeAlias = Callable[[Site], Match | None]


ANY = "*"  # Lists the rules that look at every node.


def bypass(title: str, old: ir.Value, new: ir.Value) -> Match:
    """`old` equals `new`, which exists already."""
    return Match(title, "", [old], lambda builder: [new])


def merged_rules(*tables: Mapping[str, Sequence[Rule]]) -> dict[str, list[Rule]]:
    merged: dict[str, list[Rule]] = defaultdict(list)
    for table in tables:
        for operator, rules in table.items():
            merged[operator] += rules
    return dict(merged)


def sparing_ours(rules: Mapping[str, Sequence[Rule]]) -> dict[str, list[Rule]]:
    """`rules`, but not at or just after the nodes of an earlier run.

    Those may look needless, as a fence does, and are there on purpose.
    """

    def apply(rule: Rule, site: Site) -> Match | None:
        match = rule(site)
        values = (site.result, *match.absorbed) if match else ()
        nodes = [node for value in values if (node := value.producer())]
        nodes += [each for node in nodes for each in node.predecessors()]
        return None if any(map(is_ours, nodes)) else match

    return {name: [functools.partial(apply, each) for each in own] for name, own in rules.items()}


def rule_pass(rules: Mapping[str, Sequence[Rule]], *, only_prepares: bool = False) -> Pass:
    """A pass of `rules`, listed by the operator at which each ends."""

    return lambda survey: proposal_of(survey, _search(survey, rules), only_prepares=only_prepares)


def proposal_of(
    survey: Survey, matches: list[tuple[ir.Node, Match]], *, only_prepares: bool
) -> Proposal:
    return Proposal(
        findings=[Rewrite(m.title, name_of(node), m.operator) for node, m in matches if m.title],
        emit=functools.partial(_emit, survey, matches) if matches else None,
        opset=max((each.opset for _, each in matches), default=1),
        only_prepares=only_prepares,
    )


def _search(survey: Survey, rules: Mapping[str, Sequence[Rule]]) -> list[tuple[ir.Node, Match]]:
    """From the last node to the first, so that the longest form of an idiom wins."""
    matches: list[tuple[ir.Node, Match]] = []
    replaced: set[ir.Value] = set()
    taken: set[ir.Value] = set()
    for graph, facts in survey.facts.items():
        for node in filter(facts.is_live, reversed(graph)):
            for rule in (*rules.get(kind(node), ()), *rules.get(ANY, ())):
                with contextlib.suppress(UnprovenError):
                    match = None if node.outputs[0] in taken else rule(Site(node, facts, survey))
                    if (
                        match
                        and taken.isdisjoint(match.values)
                        and replaced.isdisjoint(match.absorbed)
                        and not _needs_itself(match, facts)
                    ):
                        matches.append((node, match))
                        replaced.update(match.values)
                        taken.update(match.values, match.absorbed)
    return matches[::-1]


def _needs_itself(match: Match, facts: Facts) -> bool:
    """Whether only a value that goes can tell one of its sizes, as after a Reshape at run time."""
    going = {*match.values, *match.absorbed}
    shapes = (facts.shape(value) for value in match.values if facts.has_shape(value))
    symbols = (symbol for shape in shapes for size in shape for symbol in sizes.symbols(size))
    return any(symbol.source in going for symbol in symbols)


def _emit(survey: Survey, matches: list[tuple[ir.Node, Match]], edit: Edit) -> None:
    for node, match in matches:
        # A Shape of a replaced value stays: sizes that are spelled out prove less to later passes.
        release(edit, survey, [each for each in match.absorbed if each not in match.values])
        for (user, index), emit in match.inputs.items():
            edit.replace_input(user, index, emit(edit.builder(graph_of(user))))
        for old, new in zip(match.values, match.emit(edit.builder(graph_of(node))), strict=True):
            edit.replace(old, new)
