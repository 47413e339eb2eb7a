"""Drop `where(mask.sum(-1) < 1, 0, attention)`, which transformers' own exporter writes.

A real token sees at least its own key. So this changes only padded positions, which a shared cache
gives up, and it reads the length of the past, which a shared cache no longer shows. A step
whose padding enters a state does need those rows, so this pass also notes what they hold.
"""

import contextlib
import math

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.bias import ABSORBING, Select, Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, operand, produced_by, readers
from onnx_sdpa_fuse.graph.tensors import BOOL
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_AVERAGES = "onnx_sdpa_fuse.averages_empty_rows"


def averages_empty_rows(block: Block) -> bool:
    """Whether, in the original of a step, a query that sees no key gets the mean of all values."""
    return _AVERAGES in block.node.meta


def drop_zeroing_of_empty_rows(analyses: Analyses) -> Proposal:
    facts, found = analyses.main_facts, []
    masks = Masks(facts)
    for block in analyses.blocks:
        if block.cache and block.path and block.node.graph is analyses.model.graph:
            for node in readers(block.path[-1].outputs[0]):
                with contextlib.suppress(UnprovenError):
                    found += (
                        [(block, node)] if _zeroes_empty_rows(node, block, facts, masks) else []
                    )

    zeroed = {block for block, _ in found}
    cached = [block for block in analyses.blocks if block.cache]
    is_step = any(block.queries == 1 for block in cached)
    averaging = [e for e in cached if is_step and e not in zeroed and _wipes_out_its_scores(e)]

    def emit(edit: Edit) -> None:
        for _, node in found:
            edit.replace(node.outputs[0], operand(node, 2))
        for block in averaging:  # After a conversion to float16, the fill no longer shows it.
            block.node.meta[_AVERAGES] = True

    return Proposal(emit=emit if found or averaging else None, only_prepares=True)


def _wipes_out_its_scores(block: Block) -> bool:
    fills = set(block.bare_mask.levels or ()) - {0}
    return (
        len(fills) == 1 and -math.inf < min(fills) <= ABSORBING and not (block.sink or block.twins)
    )


def _zeroes_empty_rows(node: ir.Node, block: Block, facts: Facts, masks: Masks) -> bool:
    test = produced_by(operand(node), "Less") if kind(node) == "Where" else None
    count = test and produced_by(operand(test), "ReduceSum")
    numbers = count and produced_by(operand(count), *operators.CASTS)
    if not (test and count and numbers) or operand(node, 2) is not block.path[-1].outputs[0]:
        return False
    is_by_query = facts.rank(operand(node)) == 4 and reduced_axes(count, facts) == [3]
    shapes = {facts.shape(each) for each in (operand(node, 2), node.outputs[0])}
    if not is_by_query or shapes != {(*block.shape[:3], block.value_size)}:
        return False
    if facts.dtype(operand(numbers)) != BOOL or facts.number(operand(test, 1)) != 1:
        return False
    counted = Tensor(trace(operand(numbers), facts).view.expand(block.shape), BOOL)
    meaning = masks.meaning((Select(counted, True, -math.inf),), block.shape, False)
    own = block.bare_mask
    is_alike = (meaning.band, meaning.padding) == (own.band, own.padding)
    return is_alike and meaning.band is not None and meaning.token_masks == own.token_masks
