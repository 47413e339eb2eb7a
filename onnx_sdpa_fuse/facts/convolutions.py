"""Short convolutions of each channel along the tokens, and the inputs that hold their states."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    data_results,
    operand,
    operands,
    producers,
)

TIME = 2  # The axis of the tokens, as Conv has it.
_MOST_TAPS = 8


def short_taps(conv: ir.Node, facts: Facts) -> int | None:
    """Return the taps of a Conv that treats each channel alone and slides over every token."""
    if not all(map(facts.has_shape, operands(conv))) or facts.rank(operand(conv, 1)) != TIME + 1:
        return None
    channels, per_group, taps = facts.shape(operand(conv, 1))
    is_plain = (
        (channels, per_group) == (attribute(conv, "group", 1), 1)
        and list(attribute(conv, "strides", [1])) == [1]
        and attribute(conv, "auto_pad", "NOTSET") == "NOTSET"
    )
    return taps if is_plain and isinstance(taps, int) and 1 < taps <= _MOST_TAPS else None


def usual_state_length(state: ir.Value, facts: Facts) -> int | None:
    """Return the span of the short convolution that reads `state` before its new tokens.

    That is as many tokens as transformers keeps. Its exporter may leave the number open.
    """
    for joined in data_results(state, ["Concat"]):
        (concat,) = producers([joined])
        if operand(concat) is not state or attribute(concat, "axis") not in (TIME, -1):
            continue
        for conv in producers(data_results(joined, ["Conv"])):
            if taps := short_taps(conv, facts):
                (dilation,) = attribute(conv, "dilations", [1])
                return int((taps - 1) * dilation + 1)
    return None
