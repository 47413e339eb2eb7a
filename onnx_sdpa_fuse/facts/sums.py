"""The running sums of products, for devices that keep them in the type of their operands."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.contraction import summed_size
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand
from onnx_sdpa_fuse.symbolic import sizes

SUMMING = operators.MIXING | {operators.PROJECTING_ATTENTION}
# Up to this many terms, the roundings of a float16 sum are like noise. Beyond, terms of one sign
# start to fall below its last digit: they give an error of 2% here, and of 11% at four times this.
LONGEST_SAFE_SUM = 1024


def terms_of(node: ir.Node, facts: Facts) -> int | None:
    """Return the most terms that a node of `SUMMING` adds for one element; None if that varies."""
    if kind(node) == operators.QUANTISED_MATMUL:
        return int(attribute(node, "K"))
    count = summed_size(node, facts)
    if kind(node) not in operators.CONTRACTIONS and facts.has_shape(operand(node, 1)):
        first, *others = facts.shape(operand(node, 1))
        if kind(node) == "ConvTranspose":
            count = first * sizes.product(others[1:])
        else:
            count = sizes.product(others) if kind(node) in operators.CONVOLUTIONS else first
    return count if isinstance(count, int) else None
