"""Convolutions along one axis, in a region that only Transposes lead into and out of.

    Transpose(Conv(Gelu(Transpose(tokens))))   becomes   NhwcConv(Gelu(tokens))

Such a convolution is as fast with its channels first, so any other region stays as it is.
"""

import functools

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, name_of, operand, permutation, producers, readers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.layers.images import convolutions
from onnx_sdpa_fuse.passes.layers.images.moves import Move, can_be_read_last, emit_moves, move_of
from onnx_sdpa_fuse.report.data import Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import Site

_RANK = 3


def put_signals_last(analyses: Analyses) -> Proposal:
    found = [_Regions(graph, analyses) for graph in analyses.facts]
    moves = [(each.moves(), each.facts) for each in found]

    def emit(edit: Edit) -> None:
        for in_graph, facts in moves:
            emit_moves(in_graph, facts, edit)

    rewrites = [
        Rewrite(convolutions.TITLE, name_of(node), convolutions.operator_for(node, facts))
        for in_graph, facts in moves
        for node in in_graph
        if kind(node) == "Conv"
    ]
    return Proposal(rewrites, emit if rewrites else None)


class _Regions:
    """A region is a convolution with all the nodes around it that could have channels last."""

    def __init__(self, graph: ir.Graph, analyses: Analyses) -> None:
        self._graph, self._analyses = graph, analyses
        self.facts: Facts = analyses.facts[graph]
        self._move = functools.cache(self._new_move)

    def moves(self) -> dict[ir.Node, Move]:
        is_chosen: dict[ir.Node, bool] = {}
        for node in self._graph:
            if kind(node) == "Conv" and node not in is_chosen and self._move(node):
                region = list(walk([node], self._neighbours))
                is_chosen |= dict.fromkeys(region, all(map(self._needs_no_transpose, region)))
        chosen = filter(is_chosen.get, self._graph)
        return {node: move for node in chosen if (move := self._move(node))}

    def _new_move(self, node: ir.Node) -> Move | None:
        facts, result = self.facts, node.outputs[0]
        if node.graph is not self._graph or not facts.is_live(node):
            return None
        if kind(node) != "Conv":
            return move_of(node, facts, _RANK)
        if not all(facts.has_shape(e) and facts.rank(e) == _RANK for e in (operand(node), result)):
            return None
        try:
            convolve = convolutions.with_channels_last(Site(node, facts, self._analyses))
        except UnprovenError:
            return None
        return convolve and Move([operand(node)], lambda b, moved: [convolve(b, *moved)])

    def _signals(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs that would cost a Transpose, unless their channels are last already."""
        move = self._move(node)
        assert move is not None
        varying = (each for each in move.tensors if each not in self.facts.constants)
        return [each for each in varying if self.facts.rank(each) > 1]

    def _neighbours(self, node: ir.Node) -> list[ir.Node]:
        earlier = producers(each for each in self._signals(node) if not self._is_last(each))
        later = [reader for result in node.outputs for reader in readers(result)]
        return list(filter(self._move, (*earlier, *later)))

    def _is_last(self, value: ir.Value) -> bool:
        facts = self.facts
        is_typed = facts.dtype(value) is not None
        return is_typed and facts.rank(value) == _RANK and can_be_read_last(value, facts)

    def _needs_no_transpose(self, node: ir.Node) -> bool:
        entries = (each for each in self._signals(node) if not self._is_last(each))
        is_fed = all((source := each.producer()) and self._move(source) for each in entries)
        exits = (e for result in node.outputs for e in readers(result) if not self._move(e))
        is_output = any(result.is_graph_output() for result in node.outputs)
        return is_fed and not is_output and all(map(_turns_last, exits))


def _turns_last(node: ir.Node) -> bool:
    return kind(node) == "Transpose" and tuple(permutation(node, _RANK)) == images.last_order(_RANK)
