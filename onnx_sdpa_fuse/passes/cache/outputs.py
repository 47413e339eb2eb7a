"""Make the outputs of a run loud where it cannot be served, or reads padding."""

import onnx_ir as ir

from onnx_sdpa_fuse.attention.sources import result_values
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    kind,
    reader_results,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.states import find_states
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.heads import spoil_outputs

# Their kernels may give a number for NaN, as do those that round to integers.
_COMPARING = ("Relu", "Clip", "Min", "Max", "ReduceMin", "ReduceMax", "TopK", "Sign")


def mark_outputs(decoder: Decoder, edit: Edit, real: ir.Value | None, wrong_rows: ir.Value) -> None:
    """`real` is 1 at the new tokens that are real, if there is a mask."""
    facts, builder = decoder.analyses.main_facts, edit.builder(decoder.analyses.model.graph)
    heads, marked = [], []
    if real is not None and decoder.heads:
        is_padding = builder.op("Not", builder.cast(real, BOOL))
        heads = [(each, is_padding) for each in decoder.heads]
    for value in _beyond_the_reach_of_nan(decoder):
        is_wrong = builder.cast(builder.sum(builder.cast(wrong_rows, FLOAT)), BOOL)
        marked.append(
            (value, order.spoiled_if(builder, is_wrong, value, facts.dtype(value) or FLOAT))
        )
    spoil_outputs(heads, facts, edit, marked)


def _beyond_the_reach_of_nan(decoder: Decoder) -> list[ir.Value]:
    """Return such outputs as that of an ArgMax, which turns NaN into a token that looks right."""
    facts, graph = decoder.analyses.main_facts, decoder.analyses.model.graph

    def float_results(value: ir.Value) -> list[ir.Value]:
        passing = (node for node in readers(value) if not _swallows_nan(node))
        results = (each for node in passing for each in node.outputs)
        return [each for each in results if (facts.dtype(each) or FLOAT).is_floating_point()]

    blocks = [plan.block for plan in decoder.plans]
    unmarked = set(walk(result_values(blocks), reader_results))
    unmarked -= set(walk(result_values(blocks[-1:]), float_results))
    # The last layer's buffers keep their NaN, and so reach whatever other caches and states do.
    unmarked -= {*decoder.buffers.values(), *(each.present for each in find_states(graph))}
    unmarked -= set(decoder.region.exits if decoder.region else ())
    return [value for value in graph.outputs if value in unmarked]


def _swallows_nan(node: ir.Node) -> bool:
    return kind(node) in _COMPARING or "Quant" in node.op_type or "NBits" in node.op_type
