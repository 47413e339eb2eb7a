"""The states of fixed size that a hybrid decoder keeps beside its keys and values."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.queries import (
    data_results,
    data_sources,
    inputs_with_role,
    kind,
    outputs_with_role,
    readers,
)
from onnx_sdpa_fuse.graph.walk import walk

_ON_THE_WAY = operators.REARRANGING | operators.CASTS


class State(NamedTuple):
    """An input that only one fused node reads, and the output that this node makes of it.

    So one buffer may be bound as both.
    """

    past: ir.Value
    present: ir.Value
    operator: str


def find_states(graph: ir.Graph) -> list[State]:
    found = []
    for node in (each for each in graph if kind(each) in operators.RECURRENCES):
        pasts, presents = (
            inputs_with_role(node, "past_state"),
            outputs_with_role(node, "present_state"),
        )
        before = list(walk(pasts, lambda value: data_sources(value, _ON_THE_WAY)))
        after = walk(presents, lambda value: data_results(value, _ON_THE_WAY))
        outputs = [value for value in after if value.is_graph_output()]
        is_private = all(len(readers(value)) == 1 for value in before)
        if before and before[-1].is_graph_input() and is_private and len(outputs) == 1:
            found.append(State(before[-1], outputs[0], kind(node)))
    return found
