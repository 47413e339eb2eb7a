"""Whether a block is the only reader of a value."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.graph.queries import kind, producers, readers
from onnx_sdpa_fuse.graph.walk import walk

_ON_THE_WAY = operators.REARRANGING | operators.CUTS | operators.RMS_NORMS | {operators.ROTARY}
# What a present may pass through on its way out of the model.
_ON_THE_WAY_OUT = ("Identity", "Cast", "Slice", "Unsqueeze", "Concat")


def entries_into(block: Block, value: ir.Value, *, may_leave: bool = False) -> int | None:
    """Count the inputs of `block` that `value` reaches; None if something else needs it too.

    With `may_leave`, copies of the value may also be outputs of the model.
    """
    ends = {block.node, *block.path, *producers(block.cache.present if block.cache else ())}
    bypassed = set(block.bypassed)

    def is_passed(node: ir.Node) -> bool:
        if node.outputs[0] in bypassed:
            return True
        if may_leave:  # The fused node gives the present, so its own sizes cannot come from there.
            is_measured = any(kind(each) == "Shape" for each in node.outputs[0].consumers())
            return kind(node) in _ON_THE_WAY_OUT and not is_measured
        return kind(node) in _ON_THE_WAY

    def following(each: ir.Value) -> list[ir.Value]:
        return [result for node in readers(each) if node not in ends for result in node.outputs]

    count = 0
    for each in walk([value], following):
        if each.is_graph_output() and not may_leave:
            return None
        if not all(node in ends or is_passed(node) for node in readers(each)):
            return None
        count += sum(node.inputs.count(each) for node in readers(each) if node in ends)
    return count


def only_feeds(value: ir.Value, block: Block) -> bool:
    """Whether nothing but `block` needs `value`, or what is made from it on the way there."""
    return entries_into(block, value) is not None
