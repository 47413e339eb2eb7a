"""The passes that rewrite what feeds attention. They are undone if nothing is fused."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import operand_values
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Add
from onnx_sdpa_fuse.facts.linear import linear_behind
from onnx_sdpa_fuse.graph.queries import (
    graph_of,
    inputs_with_role,
    is_used,
    kind,
    operands,
    producers,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.feeders import (
    distance_tables,
    masked_biases,
    position_biases,
    projections,
    repeats,
    rotary,
    window_padding,
)
from onnx_sdpa_fuse.passes.feeders.cache_writes import cache_writes
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Pass, Proposal
from onnx_sdpa_fuse.rewriting.rules import Found, Match, Site, near_miss, proposal_of, rule_pass
from onnx_sdpa_fuse.symbolic.views import base_value

BlockRule: TypeAlias = Callable[[Block, Site], Iterable[Match]]
_AFTER_PROJECTIONS = operators.REARRANGING | operators.CUTS | operators.CASTS | operators.NORMS
_AFTER_PROJECTIONS |= {operators.ROTARY, operators.THREE_AXIS_ROTARY}
_WINDOWING = operators.REARRANGING | {"Slice", "Concat", "Pad"}


def _block_pass(rules: Mapping[str, BlockRule], emits: Collection[str] = ()) -> Pass:
    """Return a pass that applies each rule, given by its title, to each block."""

    def decide(analyses: Analyses) -> Proposal:
        found: dict[ir.Value, Match] = {}  # Blocks may share an operand.
        near_misses = []
        for block, (title, rule) in itertools.product(analyses.blocks, rules.items()):
            site = Site(block.node, analyses.facts[graph_of(block.node)], analyses)
            try:
                for match in rule(block, site):
                    found[match.values[0]] = dataclasses.replace(match, declared=emits)
            except UnprovenError as error:
                near_misses.append(near_miss(title, block.node, error))
        matches = [(node, match) for value, match in found.items() if (node := value.producer())]
        return proposal_of(analyses, Found(matches, near_misses), only_prepares=True)

    return decide


def _upstream(values: Iterable[ir.Value], passes: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Return the nodes that lead up to `values`, as far as each `passes`."""

    def earlier(node: ir.Node) -> Iterable[ir.Node]:
        inputs = inputs_with_role(node, "data") if kind(node) in _WINDOWING else operands(node)
        return filter(passes, producers(inputs))

    return set(walk(filter(passes, producers(values)), earlier))


def _after_the_last_products(values: Iterable[ir.Value]) -> set[ir.Node]:
    return _upstream(values, lambda node: kind(node) not in operators.PRODUCTS)


def _nodes_of_biases(blocks: Iterable[Block]) -> set[ir.Node]:
    terms = (step.term.view for block in blocks for step in block.bias if isinstance(step, Add))
    return _after_the_last_products(map(base_value, terms))


def _cuts_before(blocks: Iterable[Block]) -> set[ir.Node]:
    """Return the nodes between the projections of query, key and value, and the blocks."""
    ends = [value for block in blocks for value in block.bypassed]
    return _upstream(ends, lambda node: kind(node) in _AFTER_PROJECTIONS)


def _cuts_with_a_gate(blocks: Sequence[Block]) -> set[ir.Node]:
    """Return the Splits that also give what attention does not read, such as a gate for its result.

    With a product of its own for that, query, key and value can share one.
    """
    before = _cuts_before(blocks)
    read = {value for node in before for value in operands(node)}
    read |= {value for block in blocks for value in block.bypassed}
    splits = (node for node in before if kind(node) == "Split")
    return {node for node in splits if any(is_used(e) and e not in read for e in node.outputs)}


def _cuts_of_earlier_runs(analyses: Analyses) -> set[ir.Node]:
    """Return the same for blocks that are fused already, whose layers stay as that run chose."""
    kept = (node for node, match in analyses.matches if isinstance(match, Refusal))
    fused = (node for node in kept if kind(node) in operators.ATTENTIONS)
    return _after_the_last_products(value for node in fused for value in operands(node)[:3])


def _cuts_before_states(analyses: Analyses) -> set[ir.Node]:
    """A layer that goes on from a state decodes too, and a step is bound by its launches."""
    nodes = (node for node in analyses.nodes if inputs_with_role(node, "past_state"))
    return _after_the_last_products(value for node in nodes for value in operands(node))


def _projected_tensors(analyses: Analyses) -> Iterator[ir.Value]:
    for block in analyses.blocks:
        facts = analyses.facts[graph_of(block.node)]
        with contextlib.suppress(UnprovenError):  # The values may come from no linear layer.
            yield base_value(linear_behind(base_value(block.value.view), facts).source)


def _nodes_on_tokens(analyses: Analyses) -> set[ir.Node]:
    """A matrix with one row for each image is so small that more products only cost launches."""
    return {
        node
        for graph, facts in analyses.facts.items()
        for node in graph
        if any(facts.has_shape(each) and facts.rank(each) > 2 for each in node.outputs)
    }


def respell_repeats(analyses: Analyses) -> Proposal:
    gathers = (node for node in analyses.nodes if kind(node) == "GatherND")
    if not any(map(repeats.may_repeat, gathers)):
        return Proposal()  # Most models are spared a search for blocks.
    if analyses.options.fuses_layers:
        return rule_pass([repeats.RULE])(analyses)
    feeding = _after_the_last_products(v for each in analyses.blocks for v in operand_values(each))
    return rule_pass([repeats.RULE.only_at(feeding)], only_prepares=True)(analyses)


def tidy_feeders(analyses: Analyses) -> Proposal:
    blocks, is_whole = analyses.blocks, analyses.options.fuses_layers
    biases = _nodes_of_biases(blocks)
    windows = _upstream(_projected_tensors(analyses), lambda node: kind(node) in _WINDOWING)
    # Under `layers`, gated feed-forward blocks are split as well. A decoder's query never is.
    cuts = _cuts_before(blocks) | (_nodes_on_tokens(analyses) if is_whole else set())
    decoding = [block for block in blocks if block.cache or block.has_fixed_cache]
    cuts -= _cuts_before(decoding) - (_cuts_with_a_gate(decoding) if is_whole else set())
    cuts -= _cuts_of_earlier_runs(analyses) | _cuts_before_states(analyses)
    rules = [
        position_biases.OUTER_SUM.only_at(biases),
        distance_tables.RULE.only_at(biases),
        window_padding.RULE.only_at(windows),
        projections.SPLIT_RULE.only_at(cuts),
    ]
    return rule_pass(rules, only_prepares=not is_whole)(analyses)


def share_lookups(analyses: Analyses) -> Proposal:
    """This comes late, as the flat indices no longer show that tokens stay apart."""
    is_slow = analyses.backend.device.gathers_by_slice
    if is_slow or all(kind(node) != "GatherElements" for node in analyses.nodes):
        return Proposal()
    rule = position_biases.RELATIVE_LOOKUP.only_at(_nodes_of_biases(analyses.blocks))
    return rule_pass([rule], only_prepares=not analyses.options.fuses_layers)(analyses)


part_masked_biases = _block_pass({"position bias": masked_biases.biases_apart_from_masks})
fuse_feeders = _block_pass(
    {"rotary embedding": rotary.rotary_embeddings, "cache write": cache_writes}, rotary.EMITS
)
join_projections = _block_pass({"joined layers": projections.joined_layers})
