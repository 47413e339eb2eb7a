"""The states of short convolutions. Like keys and values, they take the type of their layer."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.convolutions import short_taps
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    data_results,
    data_sources,
    inputs_with_role,
    kind,
    operand,
    outputs_with_role,
)
from onnx_sdpa_fuse.graph.walk import walk

_LAYOUT = operators.REARRANGING


def convolution_states(nodes: Iterable[ir.Node], facts: Facts) -> set[ir.Value]:
    """Return the pasts and presents of short convolutions, in each layout that they pass.

    A model that takes no past cuts its present from the tokens, for another model to go on from.
    """
    pasts, presents = [], []
    for node in nodes:
        if kind(node) == operators.CAUSAL_CONV:
            pasts += inputs_with_role(node, "past_state")
            presents += outputs_with_role(node, "present_state")
            presents += data_results(operand(node), ["Slice"])
        elif kind(node) == "Conv" and short_taps(node, facts):
            pasts += data_sources(operand(node), ["Concat"])[:-1]
            presents += data_results(operand(node), ["Slice"])
    before = walk(pasts, lambda each: data_sources(each, _LAYOUT))
    return {*before, *walk(presents, lambda each: data_results(each, _LAYOUT))}
