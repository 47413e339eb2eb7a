"""The shared cache of a converted model, as the structure of its graph shows it."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.queries import (
    all_nodes,
    attribute,
    element_inputs,
    input_with_role,
    inputs_with_role,
    kind,
    operand,
    operands,
    outputs_with_role,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.states import State, find_states

# transformers defines this input as the slots of the cache at which the new tokens go.
CACHE_POSITION = "cache_position"
# transformers and onnxruntime-genai define this one. A run must still show that it counts tokens.
POSITION_IDS = "position_ids"
# The input that a decoder gets if neither that nor a mask tells how full its cache is.
PAST_LENGTH = "past_sequence_length"


class Buffer(NamedTuple):
    """One tensor that the caller binds both as an input and as an output."""

    past: str
    present: str
    heads: int
    capacity: int
    size: int
    dtype: ir.DataType


class SharedCache(NamedTuple):
    buffers: list[Buffer]  # The key and the value of each layer in turn.
    states: list[State]
    query_heads: int
    # The inputs whose elements tell how full the buffers are: a mask, positions or a length.
    fill_inputs: list[ir.Value]
    takes_chunks: bool  # Whether a batch may add several tokens at once to a past.
    takes_padded_chunks: bool  # Whether those may hold padding.
    counts_padding: bool  # Whether a window holds fewer tokens for the padding within it.
    keeps_padding: bool  # Whether each token lies at its column. Else real tokens close up.
    window: int | None  # The shortest that the cache can outgrow, and that may then hold no holes.

    @property
    def capacity(self) -> int:
        return self.buffers[0].capacity


def find_shared_cache(model: ir.Model) -> SharedCache | None:
    presents = {_behind_branches(each): each for each in model.graph.outputs}
    nodes = [node for node in all_nodes(model) if _shares_its_cache(node, presents)]
    fill_inputs = _fill_inputs(model.graph, nodes[0]) if nodes else []
    if not fill_inputs:
        return None
    buffers = [_buffer(node, part, presents) for node in nodes for part in ("key", "value")]
    (past,) = inputs_with_role(nodes[0], "past_key")
    has_one_row = list(past.shape or ())[:1] == [1]
    is_counted = input_with_role(nodes[0], "query_lengths") is not None
    takes_chunks = has_one_row or is_counted or replays_its_past(nodes[0])
    unbiased = (node for node in nodes if input_with_role(node, "attention_bias") is None)
    windows = (attribute(node, "local_window_size", -1) for node in unbiased)
    window = min((each for each in windows if 0 < each < buffers[0].capacity), default=None)
    heads = attribute(nodes[0], "num_heads")
    takes_padded_chunks = not any(map(_rotates_by_slot, nodes))
    biased = [node for node in nodes if input_with_role(node, "attention_bias")]
    # Where real tokens close up, a bias only ever serves a window.
    counts_padding = any(
        0 < attribute(e, "local_window_size", -1) < buffers[0].capacity for e in biased
    )
    keeps_padding = bool(biased) and not counts_padding
    return SharedCache(
        buffers=buffers,
        states=find_states(model.graph),
        query_heads=heads,
        fill_inputs=fill_inputs,
        takes_chunks=takes_chunks,
        takes_padded_chunks=takes_padded_chunks,
        counts_padding=counts_padding,
        keeps_padding=keeps_padding,
        window=window,
    )


def replays_its_past(node: ir.Node) -> bool:
    """Whether `node` is given its cached tokens again, before several new ones of a batch."""
    picked = produced_by(operand(node), "Gather")
    is_shared = any(each.is_graph_input() for each in inputs_with_role(node, "past_key"))
    return bool(picked and produced_by(operand(picked), "Concat") and is_shared)


def _rotates_by_slot(node: ir.Node) -> bool:
    return bool(attribute(node, "do_rotary", 0)) and input_with_role(node, "positions") is None


def find_first_step_buffers(model: ir.Model) -> list[ir.Value]:
    """Return the outputs of a first-step model that this tool has filled up to a capacity."""
    return [
        value
        for value in model.graph.outputs
        if (node := produced_by(value, "Concat")) and attribute(node, "axis") == 2
        if value.shape is not None and len(value.shape) == 4 and value.shape.is_static(2)
        if (room := produced_by(operands(node)[-1], "Expand")) and _is_zero(operand(room))
    ]


def _is_zero(value: ir.Value) -> bool:
    number = stored_array(value, 1)
    return number is not None and number.shape == () and not number


def _fill_inputs(graph: ir.Graph, node: ir.Node) -> list[ir.Value]:
    def read_elements(value: ir.Value) -> list[ir.Value]:
        source = value.producer()
        return element_inputs(source) if source else []

    sources = set(walk(inputs_with_role(node, "lengths"), read_elements))
    return [value for value in graph.inputs if value in sources]


def _behind_branches(value: ir.Value) -> ir.Value:
    """Return what gives `value` in the last branch, which serves any run."""
    while node := produced_by(value, "If"):
        value = attribute(node, "else_branch").outputs[value.index()]
    return value


def _shares_its_cache(node: ir.Node, presents: Mapping[ir.Value, ir.Value]) -> bool:
    """Such a node has an input for its past and an output for its present, of one static size."""
    if kind(node) != operators.GROUP_QUERY:
        return False
    ends = [*inputs_with_role(node, "past_key"), *outputs_with_role(node, "present_key")]
    if len(ends) != 2 or not (ends[0].is_graph_input() and ends[1] in presents):
        return False
    past, present = (list(each.shape or ())[1:] for each in (ends[0], presents[ends[1]]))
    return past == present and len(past) == 3 and all(isinstance(dim, int) for dim in past)


def _buffer(node: ir.Node, part: str, presents: Mapping[ir.Value, ir.Value]) -> Buffer:
    (past,) = inputs_with_role(node, f"past_{part}")
    (own,) = outputs_with_role(node, f"present_{part}")
    present = presents.get(own, own)
    heads, capacity, size = (dim for dim in (past.shape or ())[1:] if isinstance(dim, int))
    return Buffer(str(past.name), str(present.name), heads, capacity, size, past.dtype or FLOAT)
