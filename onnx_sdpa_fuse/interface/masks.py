"""Which inputs of a model are masks, and what they hold at real tokens and at padding."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.masks import Masks, given, reads_of
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import graph_of


class MaskValues(NamedTuple):
    real: float
    padded: float


def find_masks(
    graph: ir.Graph, facts: Mapping[ir.Graph, Facts], blocks: Iterable[Block]
) -> dict[ir.Value, MaskValues]:
    """Return the inputs by which the blocks hide keys."""
    found: dict[ir.Value, MaskValues] = {}
    masks_of = functools.cache(lambda each: Masks(facts[each]))
    for block in {each.bias: each for each in blocks}.values():
        found |= _by_meaning(block, masks_of(graph_of(block.node)))
    return {value: each for value, each in found.items() if value.graph is graph}


def _by_meaning(block: Block, masks: Masks) -> dict[ir.Value, MaskValues]:
    """An input is a mask if some step of the bias hides every key where it holds 0, or 1."""
    found = {}
    for step in block.bias:
        cases = masks.cases([step], block.shape, reads_inputs=True)
        for value in (read.value for read in reads_of(cases) if read.value.is_graph_input()):
            hiding = [all(hides(case.leaf) for case in given(cases, {value: at})) for at in (0, 1)]
            if hiding[0] != hiding[1]:
                found[value] = MaskValues(real=int(hiding[0]), padded=int(hiding[1]))
    return found
