"""`repeat_interleave` as optimum exports it: an Expand, indexed by a mask that is true throughout.

It hides rotary tables and repeated heads, and on CUDA its NonZero waits for the device.
A simplifier leaves the places of that mask as stored indices.
"""

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import is_true_throughout
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    kind,
    operand,
    operands,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import stored_array, stored_tensor
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic.sizes import Shape

_TITLE = "repeated elements"


def may_repeat(gather: ir.Node) -> bool:
    """Whether a GatherND is worth a closer look. This needs no facts."""
    indices = operand(gather, 1)
    return bool(produced_by(indices, "Transpose")) or stored_tensor(indices) is not None


def _lists_every_place(indices: ir.Value, grid: Shape, facts: Facts) -> bool:
    """Whether `indices` are those of all elements of a matrix of the shape `grid`, in order."""
    if len(grid) != 2 or facts.shape(indices) != (grid[0] * grid[1], 2):
        return False
    if (stored := stored_array(indices, READING_LIMIT)) is not None:
        static = [size for size in grid if isinstance(size, int)]
        return np.array_equal(stored, np.argwhere(np.ones(static, bool)))
    turn = produced_by(indices, "Transpose")
    places = turn and produced_by(operand(turn), "NonZero")
    if not (turn and places) or permutation(turn, 2) != [1, 0]:
        return False
    return facts.shape(operand(places)) == grid and is_true_throughout(operand(places), facts)


def _picks_everything(site: Site) -> Match | None:
    """A Transpose after it is taken in, as it undoes one before the Expand."""
    facts, is_transposed = site.facts, kind(site.node) == "Transpose"
    gather = produced_by(operand(site.node), "GatherND") if is_transposed else site.node
    if gather is None or attribute(gather, "batch_dims"):
        return None
    source, indices = operands(gather)
    if not (facts.has_shape(source) and facts.has_shape(indices)):
        return None
    if not _lists_every_place(indices, facts.shape(source)[:2], facts):
        return None
    rank = facts.rank(site.result)
    order = permutation(site.node, rank) if is_transposed else list(range(rank))
    # The source has one more axis, for the repeats. That stays after the axis that is repeated.
    axes = [axis + 1 for axis in order]
    axes.insert(axes.index(1), 0)
    view = trace(source, facts).view.transpose(axes)

    def emit(builder: Builder) -> list[ir.Value]:
        return [builder.reshape(builder.view(view), view.shape, facts.shape(site.result))]

    return Match(_TITLE, "Expand", [site.result], emit, gather.outputs if is_transposed else ())


RULE = Rule(_TITLE, ("GatherND", "Transpose"), _picks_everything)
