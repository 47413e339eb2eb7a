"""How many zeros a Pad adds, and where."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, axis_in, operand, optional_input
from onnx_sdpa_fuse.symbolic.sizes import Size


def zero_padding(pad: ir.Node, facts: Facts) -> dict[int, tuple[Size, Size]] | None:
    """Return the counts before and after each axis that changes; None for another fill."""
    fill = optional_input(pad, 2)
    if attribute(pad, "mode", "constant") != "constant" or (fill and facts.number(fill) != 0):
        return None
    rank, counts = facts.rank(operand(pad)), facts.sizes(operand(pad, 1))
    axes = [axis_in(rank, axis, pad) for axis in facts.axes(pad, index=3) or range(rank)]
    pairs = zip(axes, counts, counts[len(axes) :], strict=False)
    return {axis: (before, after) for axis, before, after in pairs if (before, after) != (0, 0)}
