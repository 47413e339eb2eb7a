"""Prove that some blocks, and the layers around them, mix tokens only through attention."""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.attention.sources import operand_values, term_values
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import shape_slice
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import (
    element_inputs,
    element_sources,
    graph_of,
    is_used,
    kind,
    label,
    only_describes,
    operand,
    outputs_with_role,
    producers,
    readers,
)
from onnx_sdpa_fuse.graph.refusals import Refusal, blaming
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.experts import Experts
from onnx_sdpa_fuse.tokens.layout import TokenLayout, Tokens, TokenStrides

Use: TypeAlias = tuple[ir.Node, int]
_UNKNOWN_WIDTH = 2**20
_MOST_EXTRA_NODES = 400


@dataclass
class TokenRegion:
    """Every node treats each token on its own, so the tokens may stand in any order."""

    blocks: Sequence[Block]
    facts: Facts
    tokens: Tokens
    nodes: dict[ir.Node, None] = field(default_factory=dict)
    strides_of: dict[ir.Value, TokenStrides] = field(
        default_factory=dict
    )  # Of their and the blocks' results.
    entries: dict[Use, TokenLayout] = field(default_factory=dict)  # What they read from outside.
    exits: dict[ir.Value, list[ir.Node]] = field(default_factory=dict)  # And who reads from them.
    # If the layers are no part of it: the blocks' operands, and the nodes by which those enter.
    entries_of_blocks: dict[tuple[ir.Value, TokenStrides], set[ir.Node]] = field(
        default_factory=dict
    )

    @property
    def graph(self) -> ir.Graph:
        return graph_of(self.blocks[0].node)

    def layout(self, value: ir.Value) -> TokenLayout:
        return TokenLayout(View.of(value, self.facts.shape(value)), self.strides_of[value])

    def holds_feeders(self, block: Block) -> bool:
        """Whether what an operator reads in place of the rotated query and key moves too."""
        feeders = (*block.unrotated, block.joined_qkv)
        return all(base_value(view) in self.strides_of for view in feeders if view)


def find_region(
    blocks: Sequence[Block],
    facts: Facts,
    cross: Sequence[Block] = (),
    *,
    experts: bool = False,
    outside: Iterable[ir.Value] = (),
    pair_biases: Set[ir.Node] = frozenset(),
) -> TokenRegion:
    """Return the region around `blocks`, or raise a `Refusal` that names a node in the way.

    The blocks in `cross` may stand within it too: only their queries are among its tokens. With
    `experts`, so may those that pick their tokens at run time, whose sizes must then stay the same.
    The values in `outside` are computed before the tokens move. The nodes in `pair_biases` count
    as part of their blocks, which must then see the tokens where they were.
    """
    return _Finder(blocks, facts, cross, outside, pair_biases).find(experts=experts)


def region_of_blocks_alone(blocks: Sequence[Block], facts: Facts) -> TokenRegion:
    """Return a region without layers, for tokens that move only on their way through a block."""
    return _Finder(blocks, facts, (), (), frozenset()).blocks_alone()


class _Finder:
    def __init__(
        self,
        blocks: Sequence[Block],
        facts: Facts,
        cross: Sequence[Block],
        outside: Iterable[ir.Value],
        pair_biases: Set[ir.Node],
    ) -> None:
        self._cross, self._pair_biases = cross, pair_biases
        self._facts, self._graph = facts, graph_of(blocks[0].node)
        self._tokens = Tokens(blocks[0].batch, blocks[0].queries)
        self._region = TokenRegion(blocks, facts, self._tokens)
        self._made_by = {each.value: block for block in (*blocks, *cross) for each in block.results}
        self._made_by |= {v: block for block in blocks if block.cache for v in block.cache.present}
        self._terms = [v for block in (*blocks, *cross) for v in _terms_of(block, pair_biases)]
        self._live = self._needed_for(
            (*self._graph.outputs, *self._terms, *_with_unproven_shapes(self._graph, facts))
        )
        self._wanted: dict[ir.Value, TokenStrides] = {}  # The operands of the blocks.
        # The new order is computed from these, so they must see the old one.
        self._deciding = set(queries.ancestors([*_order_sources(blocks[0]), *outside]))

    def find(self, *, experts: bool) -> TokenRegion:
        for block in (*self._region.blocks, *self._cross):
            with blaming(block.node):
                self._place_block(block)
        following = self._following()
        self._add_layers(following, Experts(self._tokens, self._facts) if experts else None)
        self._extend_backward(following)
        self._extend_forward(following)
        region = self._region
        for node in self._deciding & region.nodes.keys():
            raise Refusal(node, f"The mask depends on {label(node)}, which is part of a layer.")
        for block in region.blocks:
            if any(region.strides_of.get(v) != self._wanted[v] for v in operand_values(block)):
                raise Refusal(block.node, "Its tokens are not those of the layers before it.")
        for block in self._cross:
            query, *others = operand_values(block)
            is_following = any(each.producer() in following for each in others)
            if region.strides_of.get(query) != self._wanted[query] or is_following:
                raise Refusal(block.node, "Its queries, or its keys, come from other tokens.")
        self._check_terms()
        region.exits = self._exits()
        return region

    def blocks_alone(self) -> TokenRegion:
        region = self._region
        for block in region.blocks:
            with blaming(block.node):
                self._place_block(block)
            own = set(producers([*block.bypassed, *(block.cache.present if block.cache else ())]))
            for value in operand_values(block):
                entering = (e for e in readers(value) if e in own and e not in self._live)
                key = value, self._wanted[value]
                region.entries_of_blocks.setdefault(key, set()).update(entering)
        region.exits = self._exits()
        return region

    def _add_layers(self, following: dict[ir.Node, None], experts: Experts | None) -> None:
        """Add all that lies between the blocks, and on to the last expert."""
        region, ends = self._region, list(self._wanted)
        if experts and any(kind(node) == "NonZero" for node in following):
            ends += [node.outputs[0] for node in following if kind(node) == "ScatterElements"]
        for node in filter(self._needed_for(ends).__contains__, following):
            with blaming(node):
                if experts and experts.owns(node):
                    region.strides_of |= experts.through(node, region.strides_of)
                    region.nodes[node] = None
                else:
                    self._add(node, self._forward(node, following))
        if experts:
            experts.check_stay_within(region.nodes, filter(self._live.__contains__, self._graph))

    def _check_terms(self) -> None:
        """A bias or a factor that is computed from the tokens would not move along with them."""
        region = self._region
        for value in filter(region.strides_of.__contains__, walk(self._terms, element_sources)):
            reason = f"A bias or a factor of its scores is computed from '{value.name}'."
            raise Refusal(region.blocks[0].node, reason)
        for node in filter(self._pair_biases.__contains__, self._graph):
            if node in self._live:
                raise Refusal(node, f"{label(node)} serves more than the bias of its block.")

    def _needed_for(self, values: Iterable[ir.Value]) -> set[ir.Node]:
        """Return the nodes whose elements `values` depend on, once the blocks are one node each."""

        def sources(value: ir.Value) -> list[ir.Value]:
            block = self._made_by.get(value)
            return operand_values(block) if block else element_sources(value)

        return set(producers(each for each in walk(values, sources) if each not in self._made_by))

    def _following(self) -> dict[ir.Node, None]:
        """The nodes that depend on the elements of a block's result, in their order."""
        found: dict[ir.Node, None] = {}
        for node in filter(self._live.__contains__, self._graph):
            values = itertools.filterfalse(_is_tensor_scale, element_inputs(node))
            is_following = any(each in self._made_by or each.producer() in found for each in values)
            if is_following:
                found[node] = None
        return found

    def _place_block(self, block: Block) -> None:
        if block.node.graph is not self._graph or self._tokens.length == 1:
            raise UnprovenError("the block stands in another graph, or has one token")
        roles = OPERANDS[:1] if block in self._cross else OPERANDS
        for role, value in zip(roles, operand_values(block), strict=False):
            strides = self._tokens.in_base(block.operand(role).view, 0, 2)
            if self._wanted.setdefault(value, strides) != strides:
                raise UnprovenError(
                    "its operands find their tokens on different axes of one tensor"
                )
        width = block.heads * block.value_size
        rows = TokenStrides(0 if block.batch == 1 else block.queries * width, width)
        for result in block.results:
            self._region.strides_of[result.value] = self._tokens.in_view(result.tensor.view, rows)

    def _forward(self, node: ir.Node, following: Container[ir.Node]) -> list[TokenStrides]:
        strides_of = self._region.strides_of
        inputs = [
            (at, value) for at, value in enumerate(node.inputs) if value in strides_of and value
        ]
        found = {
            tuple(
                self._tokens.after(node, at, strides_of[value], each, self._facts)
                for each in token_results(node)
            )
            for at, value in inputs
        }
        others = (v for v in queries.reads(node) if v not in strides_of and not _is_tensor_scale(v))
        is_late = any(v.producer() in following or v in self._made_by for v in others)
        if len(found) != 1 or is_late or queries.subgraphs(node):
            raise UnprovenError(f"{label(node)} mixes tokens, or may")
        return list(found.pop())

    def _inputs(self, node: ir.Node, strides: TokenStrides) -> dict[Use, TokenLayout]:
        found = {
            (node, at): self._tokens.before(node, at, strides, self._facts)
            for at, value in enumerate(node.inputs)
            if value is not None
            and value not in self._region.strides_of
            and not only_describes(node, value)
        }
        return {use: layout for use, layout in found.items() if layout}

    def _add(self, node: ir.Node, strides_of: Sequence[TokenStrides]) -> None:
        region = self._region
        region.entries |= self._inputs(node, strides_of[0])
        region.strides_of |= dict(zip(token_results(node), strides_of, strict=True))
        for value in node.outputs:
            for use in value.uses():
                region.entries.pop((use.node, use.idx), None)
        region.nodes[node] = None

    def _backward(self, node: ir.Node) -> list[TokenStrides]:
        """Return the token strides of each result of a node that only the region reads."""
        wanted = [
            *self._wanted.items(),
            *((operand(*use), e.strides) for use, e in self._region.entries.items()),
        ]
        is_whole = all(
            e.view.shape == self._facts.shape(operand(*use))
            for use, e in self._region.entries.items()
            if operand(*use).producer() is node
        )
        found = [
            {strides for each, strides in wanted if each is value} for value in token_results(node)
        ]
        if not is_whole or any(len(each) != 1 for each in found) or queries.subgraphs(node):
            raise UnprovenError(f"{label(node)} is read in several ways")
        strides_of = [each.pop() for each in found]
        inputs = self._inputs(node, strides_of[0])
        whole = [
            (at, e)
            for (_, at), e in inputs.items()
            if e.view.shape == self._facts.shape(operand(node, at))
        ]
        if not whole or any(
            [
                self._tokens.after(node, at, each.strides, v, self._facts)
                for v in token_results(node)
            ]
            != strides_of
            for at, each in whole
        ):
            raise UnprovenError(f"{label(node)} mixes tokens, or may")
        return strides_of

    def _extend_backward(self, following: Container[ir.Node]) -> None:
        """Take in the first block's own layers, and go on to where the fewest numbers enter."""
        best, leading = None, self._needed_for(self._wanted)
        earlier = [node for node in self._graph if node in leading and node not in following]
        earlier = [node for node in earlier if node.outputs[0] not in self._facts.constants]
        for distance, node in enumerate(reversed(earlier)):
            is_forced = any(value in self._wanted for value in node.outputs)
            if not is_forced and distance >= _MOST_EXTRA_NODES:
                continue
            if is_forced:
                with blaming(node):
                    self._add(node, self._backward(node))
                best = None
            elif node not in self._deciding and not any(map(self._leaves, token_results(node))):
                with contextlib.suppress(UnprovenError):
                    self._add(node, self._backward(node))
            if best is None or self._cost() <= best[0]:
                best = self._cost(), self._snapshot()
        self._region = best[1] if best else self._region

    def _extend_forward(self, following: dict[ir.Node, None]) -> None:
        """Go on to the last node at which the fewest numbers leave."""
        later = [node for node in following if node not in self._region.nodes]
        best = self._cost() + self._width(self._exits()), self._snapshot()
        for node in later[:_MOST_EXTRA_NODES]:
            with contextlib.suppress(UnprovenError):
                self._add(node, self._forward(node, following))
                if (cost := self._cost() + self._width(self._exits())) <= best[0]:
                    best = cost, self._snapshot()
        self._region = best[1]

    def _snapshot(self) -> TokenRegion:
        region = self._region
        return TokenRegion(
            region.blocks,
            region.facts,
            region.tokens,
            {**region.nodes},
            {**region.strides_of},
            {**region.entries},
        )

    def _outside_readers(self, value: ir.Value) -> list[ir.Node]:
        nodes = (
            node for node in readers(value) if node in self._live or node.graph is not self._graph
        )
        return [node for node in nodes if node not in self._region.nodes]

    def _leaves(self, value: ir.Value) -> bool:
        return value.is_graph_output() or bool(self._outside_readers(value))

    def _exits(self) -> dict[ir.Value, list[ir.Node]]:
        leaving = filter(self._leaves, self._region.strides_of)
        return {value: self._outside_readers(value) for value in leaving}

    def _cost(self) -> int:
        views = {each.view for each in self._region.entries.values()}
        return sum(self._per_token(view.shape) for view in views)

    def _width(self, values: Iterable[ir.Value]) -> int:
        return sum(self._per_token(self._facts.shape(value)) for value in values)

    def _per_token(self, shape: Shape) -> int:
        width = sizes.divide_exactly(sizes.product(shape), self._tokens.count)
        return width if isinstance(width, int) else _UNKNOWN_WIDTH


def _terms_of(block: Block, pair_biases: Set[ir.Node]) -> list[ir.Value]:
    """Return the terms of `block`. A pair bias stands for what it reads besides query and key."""
    terms = term_values(block)
    found = walk(terms, lambda v: element_sources(v) if v.producer() in pair_biases else [])
    known = {*operand_values(block)[:2]} - {*terms}
    return [each for each in found if each.producer() not in pair_biases and each not in known]


def _with_unproven_shapes(graph: ir.Graph, facts: Facts) -> Iterator[ir.Value]:
    """Yield the values whose shape is read, and may depend on the elements of their inputs."""
    for node in graph.all_nodes():
        if kind(node) != "Shape" or not facts.is_live(node):
            continue
        if not facts.has_shape(operand(node)):
            yield operand(node)
            continue
        symbols = (each for size in shape_slice(node, facts) for each in sizes.symbols(size))
        yield from (each.source for each in symbols if each.source is not None)


def _order_sources(block: Block) -> list[ir.Value]:
    """The padding mask, and the values off which its sizes and the block's are read."""
    views = [each.tensor.view for each in block.bare_mask.token_masks]
    lengths = (block.batch, block.queries, *(size for view in views for size in view.shape))
    sources = (symbol.source for size in lengths for symbol in sizes.symbols(size))
    return [*map(base_value, views), *(each for each in sources if each is not None)]


def token_results(node: ir.Node) -> list[ir.Value]:
    """Return the results of `node` that hold tokens: the first, and the others that are read."""
    others = (value for value in node.outputs[1:] if is_used(value) and not _is_tensor_scale(value))
    return [node.outputs[0], *others]


def _is_tensor_scale(value: ir.Value) -> bool:
    """Whether `value` is a scale or zero point that dynamic quantisation finds for all tokens."""
    node = value.producer()
    return node is not None and value in outputs_with_role(node, "tensor_scale")
