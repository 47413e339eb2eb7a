"""Carry the channels-last order through the nodes between one convolution and the next.

A node that reads an image which is stored with its channels last computes in that order too.
"""

import contextlib
import functools

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.passes.layers.images.moves import Move, can_be_read_last, emit_moves, move_of
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_RANK = 4


def sink_transposes(analyses: Analyses) -> Proposal:
    moves = {graph: _moves_in(graph, facts) for graph, facts in analyses.facts.items()}

    def emit(edit: Edit) -> None:
        for graph, found in moves.items():
            emit_moves(found, analyses.facts[graph], edit)

    return Proposal(emit=emit if any(moves.values()) else None)


def _moves_in(graph: ir.Graph, facts: Facts) -> dict[ir.Node, Move]:
    moves: dict[ir.Node, Move] = {}

    @functools.cache
    def is_stored_last(value: ir.Value) -> bool:
        if value.producer() in moves:
            return True
        if facts.rank(value) != _RANK or value in facts.constants:
            return False
        return can_be_read_last(value, facts) and not trace(value, facts).view.is_plain

    for node in filter(facts.is_live, graph):
        with contextlib.suppress(UnprovenError):  # The node keeps its order.
            move = move_of(node, facts, _RANK)
            if move and any(map(is_stored_last, move.tensors)):
                moves[node] = move
    return moves
