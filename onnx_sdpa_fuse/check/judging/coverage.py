"""The blocks and routes that the inputs of a check have not exercised."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.check.samples.inputs import Sample
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.queries import PREFIX, kind, name_of
from onnx_sdpa_fuse.rewriting.analyses import Analyses, analyses_of
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size


def nodes_in_branches(model: ir.Model) -> dict[str, str]:
    """Return the fused nodes that a run may pass by, each with when it would run."""
    return {
        name_of(node): graph.doc_string
        if str(graph.name).startswith(PREFIX) and graph.doc_string
        else "in a branch"
        for graph, depth in queries.all_graphs(model.graph)
        if depth
        for node in graph
        if kind(node) in operators.ATTENTIONS
    }


def blocks_with_one_key(analyses: Analyses, samples: Sequence[Sample]) -> list[str]:
    """Name the blocks that saw a single key in every sample, so that any weights gave the same."""
    doubtful = [block for block in analyses.blocks if not sizes.at_most(2, block.keys)]
    for sample in reversed(samples):
        doubtful = [block for block in doubtful if _may_have_one_key(block, analyses, sample)]
    if not doubtful:
        return []
    # Sizes after a convolution have no formula, but they follow once the inputs' sizes are numbers.
    model = copy_of(analyses.model)
    for value in model.graph.inputs:
        if (array := samples[-1].feed.get(str(value.name))) is not None:
            value.shape = ir.Shape(array.shape)
    single = {name_of(block.node) for block in analyses_of(model).blocks if block.keys == 1}
    return [name for block in doubtful if (name := name_of(block.node)) in single]


def _may_have_one_key(block: Block, analyses: Analyses, sample: Sample) -> bool:
    known: dict[Size, Size] = {
        sizes.of(symbol): sample.feed[str(symbol.source.name)].shape[symbol.position]
        for symbol in sizes.symbols(block.keys)
        if symbol.source in analyses.model.graph.inputs and symbol.source and not symbol.is_element
        if symbol.source.name in sample.feed
    }
    return not sizes.at_most(2, sizes.assuming(block.keys, known))
