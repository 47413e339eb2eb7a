"""Passes made of small rules, each of which looks at one node and what leads up to it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.idioms import Bindings, Idiom
from onnx_sdpa_fuse.graph.queries import graph_of, kind, name_of
from onnx_sdpa_fuse.passes.base import Pass, Proposal, Refusal, Survey, release
from onnx_sdpa_fuse.report.data import Declined, Rewrite


@dataclass(frozen=True)
class Match:
    """`emit` builds a new value for each of `values`."""

    title: str
    operator: str  # The new node that matters, for the report.
    values: Sequence[ir.Value]
    emit: Callable[[Builder], Sequence[ir.Value]]
    # The original values that it makes needless. No other match of the pass may replace them.
    absorbed: Sequence[ir.Value] = ()
    opset: int = 1


class Site(NamedTuple):
    """Where a rule looks."""

    node: ir.Node
    facts: Facts
    survey: Survey

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    def matches(self, idiom: Idiom) -> Iterator[Bindings]:
        return idiom.matches(self.survey.model, self.result)


# A rule returns None for a node that is none of its business. It raises `UnprovenError` where
# it lacks a fact, which comes to the same, and `Declining` for a reason that the user should know.
Rule: TypeAlias = Callable[[Site], Match | None]


class Declining(Refusal):
    def __init__(self, title: str, node: ir.Node, reason: str) -> None:
        super().__init__(node, reason)
        self.title = title


def rule_pass(rules: Mapping[str, Sequence[Rule]], *, only_prepares: bool = False) -> Pass:
    """A pass of `rules`, listed by the operator at which each ends."""

    def decide(survey: Survey) -> Proposal:
        matches, declined = _search(survey, rules)
        rewrites = [Rewrite(each.title, name_of(node), each.operator) for node, each in matches]
        return Proposal(
            findings=[*rewrites, *declined],
            emit=functools.partial(_emit, survey, matches) if matches else None,
            opset=max((each.opset for _, each in matches), default=1),
            only_prepares=only_prepares,
        )

    return decide


def _search(
    survey: Survey, rules: Mapping[str, Sequence[Rule]]
) -> tuple[list[tuple[ir.Node, Match]], list[Declined]]:
    """From the last node to the first, so that the longest form of an idiom wins."""
    matches: list[tuple[ir.Node, Match]] = []
    declined: list[Declined] = []
    taken: set[ir.Value] = set()
    for graph, facts in survey.facts.items():
        for node in reversed(graph):
            for rule in rules.get(kind(node), ()):
                if not facts.is_live(node) or node.outputs[0] in taken:
                    break
                try:
                    match = rule(Site(node, facts, survey))
                except UnprovenError:
                    continue
                except Declining as why:
                    declined.append(
                        Declined(why.title, name_of(node), name_of(why.node), why.reason)
                    )
                    break
                if match is not None and taken.isdisjoint((*match.values, *match.absorbed)):
                    matches.append((node, match))
                    taken.update(match.values, match.absorbed)
    return matches[::-1], declined[::-1]


def _emit(survey: Survey, matches: list[tuple[ir.Node, Match]], edit: Edit) -> None:
    for node, match in matches:
        release(edit, survey, match.absorbed)
        for old, new in zip(match.values, match.emit(edit.builder(graph_of(node))), strict=True):
            edit.replace(old, new)
