"""The passes that rewrite what feeds attention. They are undone if nothing is fused."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Add
from onnx_sdpa_fuse.facts.linear import linear_behind
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import graph_of, is_ours, kind, operands
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.feeders import position_biases
from onnx_sdpa_fuse.passes.attention.feeders.cache_writes import cache_writes
from onnx_sdpa_fuse.passes.attention.feeders.projections import joined_layers, split_layer
from onnx_sdpa_fuse.passes.attention.feeders.rotary import rotary_embeddings
from onnx_sdpa_fuse.passes.attention.feeders.window_padding import window_padding
from onnx_sdpa_fuse.passes.attention.search import blocks
from onnx_sdpa_fuse.passes.base import Pass, Proposal, Survey
from onnx_sdpa_fuse.passes.rules import Match, Rule, Site, proposal_of, rule_pass
from onnx_sdpa_fuse.symbolic.views import base_value

BlockRule: TypeAlias = Callable[[Block, Site], Iterable[Match]]
_AFTER_PROJECTIONS = (
    traits.REARRANGING | traits.CUTS | traits.CASTS | traits.NORMS | {traits.ROTARY}
)
_WINDOWING = traits.REARRANGING | {"Slice", "Concat", "Pad"}


def _block_pass(*rules: BlockRule) -> Pass:
    def decide(survey: Survey) -> Proposal:
        found: dict[ir.Value, Match] = {}  # Blocks may share an operand.
        for block, rule in itertools.product(blocks(survey), rules):
            site = Site(block.anchor, survey.facts[graph_of(block.anchor)], survey)
            with contextlib.suppress(UnprovenError):
                found |= {match.values[0]: match for match in rule(block, site)}
        matches = [(node, match) for value, match in found.items() if (node := value.producer())]
        return proposal_of(survey, matches, only_prepares=True)

    return decide


def _upstream(values: Iterable[ir.Value], passes: Callable[[ir.Node], bool]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and passes(node):
            found.add(node)
            pending += operands(node)[: 1 if kind(node) in _WINDOWING - {"Concat"} else None]
    return found


def _cuts_before(found: Iterable[Block]) -> set[ir.Node]:
    """The nodes between the layers that make query, key and value, and the blocks."""
    ends = [value for block in found for value in block.bypassed]
    return _upstream(ends, lambda node: kind(node) in _AFTER_PROJECTIONS)


def _cuts_of_earlier_runs(survey: Survey) -> set[ir.Node]:
    """The same for the blocks that are fused already, whose layers stay as that run chose."""
    nodes = survey.model.graph.all_nodes()
    fused = (node for node in nodes if is_ours(node) and kind(node) in traits.ATTENTIONS)
    ends = [value for node in fused for value in operands(node)[:3]]
    return _upstream(ends, lambda node: kind(node) not in traits.CONTRACTIONS)


def _source_of(block: Block, survey: Survey) -> Iterator[ir.Value]:
    with contextlib.suppress(UnprovenError):
        layer = linear_behind(base_value(block.value.view), survey.facts[graph_of(block.anchor)])
        yield base_value(layer.source)


def _only_at(nodes: Container[ir.Node], rule: Rule) -> Rule:
    return lambda site: rule(site) if site.node in nodes else None


def tidy_feeders(survey: Survey) -> Proposal:
    found, rules = blocks(survey), defaultdict[str, list[Rule]](list)
    terms = (step.term.view for block in found for step in block.bias if isinstance(step, Add))
    biases = _upstream(map(base_value, terms), lambda node: kind(node) not in traits.CONTRACTIONS)
    for name, own in position_biases.RULES.items():
        rules[name] += [_only_at(biases, rule) for rule in own]
    sources = [value for block in found for value in _source_of(block, survey)]
    rules["Pad"] = [_only_at(_upstream(sources, lambda n: kind(n) in _WINDOWING), window_padding)]
    # Under `layers`, gated feed-forward blocks are split as well. A decoder's query never is.
    cuts = set(survey.model.graph.all_nodes()) if survey.options.layers else _cuts_before(found)
    cuts -= _cuts_before(block for block in found if block.cache or block.has_fixed_cache)
    cuts -= _cuts_of_earlier_runs(survey)
    rules |= {name: [_only_at(cuts, split_layer)] for name in traits.CUTS}
    return rule_pass(rules, only_prepares=not survey.options.layers)(survey)


fuse_feeders = _block_pass(rotary_embeddings, cache_writes)
join_projections = _block_pass(joined_layers)
