"""The first-step model of an encoder-decoder: it has no past, and starts the buffers.

Its keys and values are filled up with zeros to the capacity, so that the caller can bind the
same buffers to them as to the model of the later steps. Those of the encoder stay as they are.
"""

import onnx_ir as ir

from onnx_sdpa_fuse.attention.sources import attends_to_own_tokens, result_values
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import name_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.interface.caches import keys_and_values
from onnx_sdpa_fuse.passes.cache.premises import mask_input
from onnx_sdpa_fuse.report.data import Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.symbolic.views import View


def start_buffers(analyses: Analyses) -> Proposal | None:
    """Return None for a model that is no such first step."""
    blocks, facts, capacity = analyses.blocks, analyses.main_facts, analyses.options.shared_cache
    results = result_values(blocks)
    square = (block for block in blocks if block.queries == block.keys)
    own = [block for block in square if attends_to_own_tokens(block, results, facts)]
    if not own or len(own) == len(blocks) or capacity is None:
        return None
    shapes = {block.key.view.shape for block in own} | {block.value.view.shape for block in own}
    of_own_blocks = keys_and_values(own, [])
    presents = [
        value
        for value in analyses.model.graph.outputs
        if value in of_own_blocks
        if facts.has_shape(value) and facts.shape(value) in shapes
    ]
    if not presents:
        return None
    for block in own:
        if mask_input(analyses, block) is not None or block.bare_mask.token_masks:
            raise Refusal(block.node, "It starts a cache, and its mask may hide padding.")

    def emit(edit: Edit) -> None:
        builder = edit.builder(analyses.model.graph)
        for value in presents:
            view = View.of(value, facts.shape(value))
            room = capacity - view.shape[2]
            buffer = builder.view(builder.padded(view, 2, room, facts.dtype(value) or FLOAT))
            _, heads, _, size = view.shape
            assert isinstance(heads, int) and isinstance(size, int)
            value.shape = ir.Shape([(value.shape or [None])[0], heads, capacity, size])
            edit.insert_after(value, buffer, [])

    note = (
        f"Its {len(presents)} outputs for its own keys and values hold {capacity:,} positions."
        " Bind the buffers of the later steps to them."
    )
    return Proposal([Rewrite("shared cache", name_of(own[0].node), "Concat"), note], emit)
