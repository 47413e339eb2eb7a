"""States that a caller may feed back, such as those of linear attention and short convolutions."""

from collections.abc import Container, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import operand_values, result_values
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import element_sources, reader_results
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import base_value


def takes_one_token(block: Block) -> bool:
    """A decoder that was traced on one token has no causal mask, whatever sizes it declares."""
    return block.queries == 1 or block.mask.band == Band()


def state_after_padding(
    blocks: Sequence[Block], analyses: Analyses, overwritten: Container[ir.Value] = ()
) -> Refusal | None:
    """A shared cache changes what padded positions hold, and a state would carry that on.

    Any output that follows attention, and that fits an input other than the tokens, may be one.
    The values in `overwritten` hold nothing of what padded positions held before.
    """
    facts, interface = analyses.main_facts, analyses.interface
    caches = [block.cache for block in blocks if block.cache]
    pasts = {base_value(view) for cache in caches for view in cache.past}
    presents = {value for cache in caches for value in cache.present}
    inputs = [
        each for each in interface.inputs if each not in pasts and each not in interface.masks
    ]
    # If nothing else leads to the first values, that input holds the tokens themselves.
    leading = set(walk(operand_values(blocks[0])[2:], element_sources)).intersection(inputs)
    tokens = leading if len(leading) == 1 else set()
    length = 1 if takes_one_token(blocks[0]) else blocks[0].queries

    def changed(value: ir.Value) -> list[ir.Value]:
        return [each for each in reader_results(value) if each not in overwritten]

    following = set(walk(result_values(blocks), changed))
    outputs = [e for e in analyses.model.graph.outputs if e in following]
    outputs = [each for each in outputs if trace(each, facts).view.base not in presents]
    for state in (each for each in inputs if each not in tokens):
        for output in (e for e in outputs if _fits(e, state, length, facts)):
            reason = (
                f"Its output '{output.name}' may come back as '{state.name}', and would carry"
                " padded positions, which change, into later runs."
            )
            return Refusal(output.producer() or blocks[0].node, reason)
    return None


def _fits(output: ir.Value, state: ir.Value, length: Size, facts: Facts) -> bool:
    dtype = facts.dtype(state) or FLOAT
    if not dtype.is_floating_point() or facts.dtype(output) not in (dtype, None):
        return False
    if not (facts.has_shape(output) and facts.has_shape(state)):
        return True
    given, wanted = facts.shape(output), facts.shape(state)
    if len(given) != len(wanted) or (not isinstance(length, int) and length in given):
        return False  # With a row for each token, it belongs to its own run.
    pairs = zip(given, wanted, strict=True)
    return all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in pairs)
