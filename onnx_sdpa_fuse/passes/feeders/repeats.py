"""`repeat_interleave` as optimum exports it: an Expand, indexed by a mask that is true throughout.

It hides rotary tables and repeated heads, and on CUDA its NonZero waits for the device.
"""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import is_true_throughout
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, permutation, produced_by
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

_TITLE = "repeated elements"


def _picks_everything(site: Site) -> Match | None:
    """A Transpose after it is taken in, as it undoes one before the Expand."""
    facts, is_transposed = site.facts, kind(site.node) == "Transpose"
    gather = produced_by(operand(site.node), "GatherND") if is_transposed else site.node
    turn = gather and produced_by(operand(gather, 1), "Transpose")
    places = turn and produced_by(operand(turn), "NonZero")
    if not (gather and turn and places) or attribute(gather, "batch_dims"):
        return None
    mask, source = operand(places), operand(gather)
    is_whole = facts.shape(mask) == facts.shape(source)[:2] and facts.rank(mask) == 2
    if not (is_whole and permutation(turn, 2) == [1, 0] and is_true_throughout(mask, facts)):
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
