"""A head that reads a padded position gives NaN, since that position was never computed.

A classifier on the first token does so in a left-padded row, and attention over the tokens in a
row without any. The NaN goes onto the model's outputs: a ReLU on the way would swallow it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import axis_map
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    element_inputs,
    graph_of,
    kind,
    label,
    record_of,
    settings_of,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.layout import TokenLayout
from onnx_sdpa_fuse.tokens.padding_readers import Heads
from onnx_sdpa_fuse.tokens.region import TokenRegion, token_results


class Head(NamedTuple):
    # From booleans of [batch, length] that are true at padding, to a count for each row of the
    # head's result, which is above 0 if that row has read padding.
    reads: Callable[[Builder, ir.Value], ir.Value]
    # The outputs that depend on it, and whether each of their rows does so only on its own.
    outputs: dict[ir.Value, bool]


def find_heads(
    heads: Heads, region: TokenRegion, model: ir.Model, *, marks_ids: bool = False
) -> list[Head]:
    """Raises a `Refusal` for a head that could not be loud. With `marks_ids`, -1 counts as loud."""
    found = []
    for pick, layout in heads.picks.items():
        outputs = _outputs_after(pick, {pick.outputs[0]: True}, region.facts, model, marks_ids)
        found.append(Head(functools.partial(_padded_picks, pick, layout, region), outputs))
    for block in heads.blocks:
        outputs = _outputs_after(
            block.node, _results(block, region), region.facts, model, marks_ids
        )
        found.append(Head(_empty_rows, outputs))
    return found


def _results(block: Block, region: TokenRegion) -> dict[ir.Value, bool]:
    width = block.queries * block.heads * block.value_size
    rows = View.of(None, (region.tokens.batch, width)).axes[:1]
    return {each.value: each.tensor.view.axes[:1] == rows for each in block.results}


def _outputs_after(
    head: ir.Node, results: dict[ir.Value, bool], facts: Facts, model: ir.Model, marks_ids: bool
) -> dict[ir.Value, bool]:
    reason = f"{label(head)} may read padded positions, and"
    if head.graph is not model.graph:
        raise Refusal(head, f"{reason} stands in a branch.")
    by_row = {value: each and _has_rows(value, facts) for value, each in results.items()}
    for node in model.graph:
        sources = [value for value in element_inputs(node) if value in by_row]
        if sources and record_of(node).waits_for_data:
            raise Refusal(head, f"{reason} the shape of {label(node)} would follow from them.")
        if sources and node.outputs[0] not in results:
            is_apart = all(by_row[each] and _keeps_rows(node, each, facts) for each in sources)
            # The scale of dynamic int8 moves with any other token too, so its readers are no more
            # wrong. As an output of the model, it is.
            by_row |= {each: False for each in node.outputs if each.is_graph_output()}
            by_row |= {each: is_apart and _has_rows(each, facts) for each in token_results(node)}
    outputs = {value: by_row[value] for value in model.graph.outputs if value in by_row}
    for value in outputs:
        dtype = value.type.dtype if isinstance(value.type, ir.TensorType) else BOOL
        if not (dtype.is_floating_point() or (marks_ids and dtype.is_integer())):
            raise Refusal(head, f"{reason} the output '{value.name}' has no NaN to tell that by.")
    return outputs


def _has_rows(value: ir.Value, facts: Facts) -> bool:
    return facts.has_shape(value) and facts.rank(value) > 0


def _keeps_rows(node: ir.Node, source: ir.Value, facts: Facts) -> bool:
    """Whether each index of the first axis of `source` reaches only that index of the results."""
    with contextlib.suppress(UnprovenError):
        if any(facts.shape(each)[:1] != facts.shape(source)[:1] for each in token_results(node)):
            return False
        uses = [at for at, each in enumerate(node.inputs) if each is source]
        is_reshape = kind(node) in operators.RESHAPES and uses == [0]
        return is_reshape or {axis_map(node, at, facts).get(0) for at in uses} == {0}
    return False


def _padded_picks(
    pick: ir.Node, layout: TokenLayout, region: TokenRegion, builder: Builder, is_padding: ir.Value
) -> ir.Value:
    """Pick from the flags what the head picks from the tokens."""
    tokens = region.tokens
    shape = (tokens.count, tokens.first(layout).shape[2])
    column = builder.op("Reshape", is_padding, builder.shape((-1, 1)))
    flags = order.laid_out(
        builder, builder.op("Expand", column, builder.shape(shape)), layout, tokens
    )
    picked = builder.call(kind(pick), flags, *pick.inputs[1:], **settings_of(pick))
    rows = (0, -1) if region.facts.rank(pick.outputs[0]) else (1, 1)
    return builder.sum(builder.op("Reshape", builder.cast(picked, FLOAT), builder.shape(rows)), 1)


def _empty_rows(builder: Builder, is_padding: ir.Value) -> ir.Value:
    return builder.along("ReduceMin", builder.cast(is_padding, FLOAT), 1)


def spoil_outputs(
    heads: Iterable[tuple[Head, ir.Value]],
    facts: Facts,
    edit: Edit,
    marked: Iterable[tuple[ir.Value, ir.Value]] = (),
) -> None:
    """Each head comes with the flags of its region's padding.

    `marked` pairs outputs with what replaces them already, for other reasons.
    """
    spoiled = dict(marked)
    for head, is_padding in heads:
        for output, is_by_row in head.outputs.items():
            builder = edit.builder(graph_of(output))
            count = head.reads(builder, is_padding)
            if is_by_row:
                column = builder.shape((-1, *[1] * (facts.rank(output) - 1)))
                count = builder.op("Reshape", count, column)
            is_wrong = builder.cast(count if is_by_row else builder.sum(count), BOOL)
            value = spoiled.get(output, output)
            spoiled[output] = order.spoiled_if(builder, is_wrong, value, output.dtype or FLOAT)
    for output, value in spoiled.items():
        edit.insert_after(output, value, ())
