"""Passes made of small rules, each of which looks at one node and what leads up to it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import LeftLayerError, UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.earlier_runs import checks_sizes, is_fence
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.idioms import Bindings, Idiom
from onnx_sdpa_fuse.graph.queries import graph_of, kind, name_of, producers
from onnx_sdpa_fuse.report.data import Declined, LeftLayer, NearMiss, Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Pass, Proposal, fold_shape_readers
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
    needs_sizes: bool = True  # Whether `emit` may spell out a size of `values`.
    dtype: ir.DataType | None = None  # Of `operator`, where that is not the type of the site.
    declared: Collection[str] = ()  # What its rule `emits`.
    tidies: bool = False  # As its rule says.


class Site(NamedTuple):
    """Where a rule looks."""

    node: ir.Node
    facts: Facts
    analyses: Analyses

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    def objection(self, operator: str, dtype: ir.DataType | None = None) -> str:
        """Say why the backend does not run `operator`; empty if it does."""
        return self.analyses.backend.objection(operator, dtype)

    def gains_from(self, operator: str) -> bool:
        """Whether `operator` runs here in the type of the result, and is not slow."""
        dtype = self.facts.dtype(self.result)
        is_bad = self.objection(operator, dtype) or self.analyses.backend.drawback(operator, dtype)
        return dtype is not None and not is_bad

    def allows_opset(self, opset: int) -> bool:
        return not self.analyses.opset_objection(opset)

    def matches(self, idiom: Idiom) -> Iterator[Bindings]:
        return idiom.matches(self.analyses.model, self.result)


@dataclass(frozen=True)
class Rule:
    """`find` returns None for a node that is none of its business.

    For one that nearly matches, it raises `UnprovenError`, and `--explain` shows the reason.
    For a whole layer that must stay, it raises `LeftLayerError`, which every report shows.
    """

    title: str
    ends_at: Container[str] | None  # The operators that it looks at; None for all.
    find: Callable[[Site], Match | None]
    # The fused operators that its matches may build. One that the backend lacks, or is slow at,
    # makes the match a near miss. Plain nodes need no mention.
    emits: Collection[str] = ()
    tidies: bool = False

    def match(self, site: Site) -> Match | None:
        match, backend = self.find(site), site.analyses.backend
        if match is not None and match.operator in self.emits:
            dtype = match.dtype or site.facts.dtype(site.result)
            opset = max(site.analyses.opset, match.opset)
            if problem := backend.objection(match.operator, dtype, opset) or backend.drawback(
                match.operator, dtype
            ):
                raise UnprovenError(f"{match.operator} cannot serve: {problem}")
        return match and dataclasses.replace(match, declared=self.emits, tidies=self.tidies)

    def tidying(self) -> "Rule":
        """Return this rule, as no reason to change a result again: each leaves it some work."""
        return dataclasses.replace(self, tidies=True)

    def only_at(self, nodes: Container[ir.Node]) -> "Rule":
        """Return this rule, limited to `nodes`."""
        return dataclasses.replace(
            self, find=lambda site: self.find(site) if site.node in nodes else None
        )

    def sparing_fences(self) -> "Rule":
        """Return this rule, but not where it would take a fence for a needless node."""

        def find(site: Site) -> Match | None:
            match = self.find(site)
            nodes = producers((site.result, *match.absorbed)) if match else []
            is_check = match is not None and any(map(checks_sizes, site.result.consumers()))
            return None if is_check or any(map(is_fence, nodes)) else match

        return dataclasses.replace(self, find=find)


class Found(NamedTuple):
    """The matches of a pass, each with its last node, and the rules that nearly matched."""

    matches: list[tuple[ir.Node, Match]]
    near_misses: Sequence[Declined]


def bypass(title: str, old: ir.Value, new: ir.Value) -> Match:
    """`old` equals `new`, which exists already."""
    return Match(title, "", [old], lambda builder: [new])


def rule_pass(rules: Sequence[Rule], *, only_prepares: bool = False) -> Pass:
    """Return a pass that applies `rules`. At each node, the first one that matches wins."""

    def decide(analyses: Analyses) -> Proposal:
        return proposal_of(analyses, _search(analyses, rules), only_prepares=only_prepares)

    return decide


def proposal_of(analyses: Analyses, found: Found, *, only_prepares: bool) -> Proposal:
    matches = found.matches
    rewrites = [Rewrite(m.title, name_of(node), m.operator) for node, m in matches if m.title]
    only_tidies = bool(matches) and all(each.tidies for _, each in matches)
    return Proposal(
        findings=[*rewrites, *found.near_misses],
        emit=functools.partial(_emit, analyses, matches) if matches else None,
        opset=max((each.opset for _, each in matches), default=1),
        only_prepares=only_prepares or (only_tidies and analyses.may_be_a_result),
    )


def near_miss(title: str, node: ir.Node, error: UnprovenError) -> Declined:
    finding = LeftLayer if isinstance(error, LeftLayerError) else NearMiss
    return finding(title, name_of(node), name_of(node), f"{error.reason}.")


def _search(analyses: Analyses, rules: Sequence[Rule]) -> Found:
    """Go from the last node to the first, so that the longest form of an idiom wins."""
    matches: list[tuple[ir.Node, Match]] = []
    misses: dict[ir.Node, Declined] = {}
    replaced: set[ir.Value] = set()
    taken: set[ir.Value] = set()

    @functools.cache
    def rules_for(operator: str) -> list[Rule]:
        return [each for each in rules if each.ends_at is None or operator in each.ends_at]

    for graph, facts in analyses.facts.items():
        for node in filter(facts.is_live, reversed(graph)):
            for rule in rules_for(kind(node)):
                if node.outputs[0] in taken:
                    break
                try:
                    match = rule.match(Site(node, facts, analyses))
                except UnprovenError as error:
                    misses.setdefault(node, near_miss(rule.title, node, error))
                    continue
                if match is None or (match.needs_sizes and _needs_itself(match, facts)):
                    continue
                if taken.isdisjoint(match.values) and replaced.isdisjoint(match.absorbed):
                    matches.append((node, match))
                    replaced.update(match.values)
                    taken.update(match.values, match.absorbed)
    left = [miss for node, miss in misses.items() if node.outputs[0] not in taken and miss.kind]
    return Found(matches[::-1], left[::-1])


def _needs_itself(match: Match, facts: Facts) -> bool:
    """Whether only a value that goes can tell one of its sizes, as after a Reshape at run time."""
    going = {*match.values, *match.absorbed}
    shapes = (facts.shape(value) for value in match.values if facts.has_shape(value))
    symbols = (symbol for shape in shapes for size in shape for symbol in sizes.symbols(size))
    return any(symbol.source in going for symbol in symbols)


def _emit(analyses: Analyses, matches: list[tuple[ir.Node, Match]], edit: Edit) -> None:
    for node, match in matches:
        # A Shape of a replaced value stays: sizes that are spelled out prove less to later passes.
        fold_shape_readers(
            edit, analyses, [each for each in match.absorbed if each not in match.values]
        )
        for (user, index), emit in match.inputs.items():
            edit.replace_input(user, index, emit(edit.builder(graph_of(user))))
        builder = edit.builder(graph_of(node))
        known = len(builder.nodes)
        for old, new in zip(match.values, match.emit(builder), strict=True):
            edit.replace(old, new)
        fused = {kind(each) for each in builder.nodes[known:]} & operators.FUSED
        assert fused.issubset(match.declared), f"'{match.title}' does not declare {fused}"
