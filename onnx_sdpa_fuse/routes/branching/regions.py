"""Which choices share their `If`s, and which nodes go inside those.

On CUDA each branch that runs holds its own streams and workspaces. So all the layers of a region
are copied into a few branches, rather than each layer getting an `If` of its own.
"""

import functools
import heapq
from collections.abc import Container, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.placement import Placement
from onnx_sdpa_fuse.graph.queries import kind, producers
from onnx_sdpa_fuse.graph.tensors import stored_tensor
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.routes.branching import choices
from onnx_sdpa_fuse.routes.branching.choices import Tests, is_choice

MOST_IFS = 4
SMALL = 16  # Elements of a constant, such as a shape, that each branch may hold for itself.


class _Run(NamedTuple):
    members: list[ir.Node]  # The choices.
    following: set[ir.Node]  # They, and what is computed from them.


class GraphIndex:
    """A sorted graph, and what holds for its nodes whichever region they are in."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes = list(graph)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.reads = {node: queries.reads(node) for node in self.nodes}
        placement = Placement(graph)
        self.constants = placement.constants
        # The constant nodes that come from large tensors, and so stay outside the branches. The
        # rest goes where it is needed: onnxruntime's transformer optimiser drops an outer node that
        # only a nested branch reads.
        self.weights: set[ir.Node] = set()
        # onnxruntime keeps sizes on the host only within one graph, so each computes its own.
        self.sizes = placement.sizes
        self.claimed: set[ir.Node] = set()  # By the regions found so far.
        for node in filter(self.constants.__contains__, self.nodes):
            if any(map(self._is_weight, (*self.reads[node], *node.outputs))):
                self.weights.add(node)

    def _is_weight(self, value: ir.Value) -> bool:
        tensor = stored_tensor(value)
        return value.producer() in self.weights if tensor is None else tensor.size > SMALL

    def readers(self, node: ir.Node) -> Iterator[ir.Node | None]:
        """The nodes of this graph that read a result of `node`. None is for the graph itself."""
        for value in node.outputs:
            if value.is_graph_output():
                yield None
            yield from (self.holder(each) for each in value.consumers())

    def holder(self, node: ir.Node) -> ir.Node | None:
        return node if node in self.position else self._holders.get(node)

    @functools.cached_property
    def _holders(self) -> dict[ir.Node, ir.Node]:
        return {
            inner: node
            for node in self.nodes
            for body in queries.subgraphs(node)
            for inner in body.all_nodes()
        }

    def regions(self) -> Iterator["BranchRegion"]:
        """Copies of a Softmax, such as an expert router's, would look like missed attention.

        So a region is cut at each, as long as that leaves every piece an `If`.
        """
        for whole in self._runs(self.nodes, cuts_at=()):
            first, last = (self.position[whole.members[at]] for at in (0, -1))
            pieces = list(self._runs(self.nodes[first : last + 1], cuts_at=operators.SOFTMAXES))
            pieces = pieces if len(pieces) <= MOST_IFS else [whole]
            yield from (BranchRegion(self, *each, MOST_IFS // len(pieces)) for each in pieces)

    def _runs(self, nodes: list[ir.Node], cuts_at: Container[str]) -> Iterator[_Run]:
        """From one choice to the last that shares a test with any in the run."""
        last = {
            test: self.position[node] for node in filter(is_choice, nodes) for test in _tests(node)
        }
        run, end = _Run([], set()), 0
        for node in nodes:
            is_following = any(value.producer() in run.following for value in self.reads[node])
            is_late = is_choice(node) and any(t.producer() in run.following for t in _tests(node))
            is_cut = is_late or (is_following and kind(node) in cuts_at)
            if run.members and (is_cut or self.position[node] > end):
                yield run
                run, is_following = _Run([], set()), False
            if is_choice(node):
                run.members.append(node)
                end = max(end, *(last[test] for test in _tests(node)))
            run.following.update([node] if is_following or is_choice(node) else ())
        yield from [run] if run.members else ()


def _tests(choice: ir.Node) -> list[ir.Value]:
    return [test for each in choices.alternatives(choice) for test in each.tests]


class BranchRegion:
    """`variants` are tried in order, and each has its own copy of the `inner` nodes it needs."""

    def __init__(
        self,
        index: GraphIndex,
        members: list[ir.Node],
        following: Container[ir.Node],
        most_ifs: int,
    ) -> None:
        self.index, self.members = index, members
        self.variants = _variants(members, most_ifs)
        self._between = self._leading_to_members(following)
        self.inner = self._with_private_nodes()
        index.claimed |= self.inner
        self.results = [
            value
            for node in sorted(self._between - index.sizes, key=index.position.__getitem__)
            for value in node.outputs
            if value.is_graph_output() or not all(map(self._is_inner, value.consumers()))
        ]

    def _is_inner(self, node: ir.Node) -> bool:
        return self.index.holder(node) in self.inner

    def _leading_to_members(self, following: Container[ir.Node]) -> set[ir.Node]:
        def earlier(node: ir.Node) -> list[ir.Node]:
            return [each for each in producers(self.index.reads[node]) if each in following]

        return set(walk(self.members, earlier))

    def _with_private_nodes(self) -> set[ir.Node]:
        """The nodes between the choices, and those that only some variants need, such as a mask."""
        index, inner = self.index, set[ir.Node]()
        everywhere = set(range(len(self.variants)))
        wanted_by: dict[ir.Node, set[int]] = {node: set() for node in self._between}
        pending = sorted(-index.position[node] for node in self._between)
        while pending:
            node = index.nodes[-heapq.heappop(pending)]
            if not inner.issuperset(index.readers(node)):
                wanted_by[node] = everywhere
            is_between = node in self._between and node not in index.sizes
            is_shared = wanted_by[node] == everywhere or node in index.claimed
            if (is_shared or node in index.weights) and not is_between:
                continue
            inner.add(node)
            for value, variants in self._inputs_by_variant(node, wanted_by[node]):
                if (source := value.producer()) in index.position and source is not None:
                    if source not in wanted_by:
                        heapq.heappush(pending, -index.position[source])
                    wanted_by[source] = wanted_by.get(source, set()) | variants
        return inner

    def _inputs_by_variant(
        self, node: ir.Node, variants: set[int]
    ) -> Iterator[tuple[ir.Value, set[int]]]:
        """What `node` reads, and for which variants. A test runs if the earlier ones fail."""
        if not is_choice(node):
            yield from ((value, variants) for value in self.index.reads[node])
            return
        yield from ((value, set()) for value in self.index.reads[node])
        for at, tests in enumerate(self.variants):
            yield from ((test, set(range(at, len(self.variants)))) for test in tests)
            yield from ((value, variants & {at}) for value in choices.pick(node, tests)[1])


def _variants(members: list[ir.Node], most_ifs: int) -> list[Tests]:
    """The sets of tests worth a branch, the fastest first. The last is empty."""
    kinds = {tuple(each.tests for each in choices.alternatives(node)): node for node in members}
    fastest = tuple(dict.fromkeys(test for each in kinds for test in each[0]))
    by_picks: dict[tuple[int, ...], Tests] = {}
    for tests in (*(tests for each in kinds for tests in each), fastest):
        by_picks.setdefault(tuple(choices.pick(node, tests)[0] for node in kinds.values()), tests)
    *guarded, _ = (by_picks[picks] for picks in sorted(by_picks, key=sum))
    while len(guarded) > most_ifs:  # The slowest stays, as most of the remaining inputs pass it.
        del guarded[max(1, len(guarded) - 2)]
    return [*guarded, ()]
