"""What an earlier run of this tool has built on purpose, told by its structure.

Other tools rename nodes and drop metadata, so neither can be relied on.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, produced_by, readers
from onnx_sdpa_fuse.graph.tensors import stored_array

# By how the wanted shape of a Reshape starts, the readers that need it.
_READERS = {
    # onnxruntime would join these with the node before them as it loads the model, or needs to be
    # told the width of their input.
    (0, 0): operators.ATTENTIONS | {"LayerNormalization"},
    (0, 1): frozenset(operators.SKIP_NORMS),  # These take three axes.
}


def is_fence(node: ir.Node | None) -> bool:
    """Whether `node` is a Reshape or a Squeeze that looks needless, and that must stay."""
    if node is not None and kind(node) == "Squeeze" and produced_by(operand(node), "Unsqueeze"):
        return all(kind(each) in operators.CONTRACTIONS for each in readers(node.outputs[0]))
    if node is None or kind(node) != "Reshape":
        return False
    wanted = operand(node, 1)
    parts = operands(check) if (check := produced_by(wanted, "Add")) else [wanted]
    if any((own := produced_by(each, "Shape")) and operand(own) is operand(node) for each in parts):
        return True
    fixed = stored_array(wanted, 3)
    needing = _READERS.get(tuple(fixed.ravel()[:2].tolist()), ()) if fixed is not None else ()
    return bool(needing) and all(kind(each) in needing for each in readers(node.outputs[0]))


def checks_sizes(node: ir.Node) -> bool:
    """Whether `node` is the fence that ties a check of the inputs' sizes into the graph."""
    return kind(node) == "Reshape" and bool(produced_by(operand(node, 1), "Add")) and is_fence(node)


def is_guard(node: ir.Node) -> bool:
    """Whether `node` is an `If` on a computed test, with fused attention in both branches."""
    if kind(node) != "If" or not produced_by(operand(node), "Less", "And"):
        return False
    return all(
        any(kind(each) in operators.ATTENTIONS for each in body.all_nodes())
        for body in queries.subgraphs(node)
    )


def is_attention_loop(node: ir.Node) -> bool:
    """Whether `node` is a `Loop` that collects the results of fused attention, turn by turn."""
    if kind(node) != "Loop":
        return False
    (body,) = queries.subgraphs(node)
    joins = (each for each in body if kind(each) in ("SequenceInsert", "Concat"))
    parts = (part for each in joins if operand(each) in body.inputs for part in operands(each))
    return any(produced_by(each, *operators.ATTENTIONS) for each in parts)
