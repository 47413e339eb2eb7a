"""Masks that a model computes for tokens of its own, as a speech encoder does for its frames."""

from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.running.sessions import Feed, Session, as_file
from onnx_sdpa_fuse.check.running.stand_ins import runnable_original
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.edit import remove_unused
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.tokens.padding_readers import mask_origin


class FrameMasks:
    """Runs the part of the original that computes them."""

    def __init__(self, analyses: Analyses, provider: Provider, scratch: Path) -> None:
        self._is_zero_at_padding = _computed_masks(analyses)
        self._session = None
        if self._is_zero_at_padding:
            part = _part_that_gives(analyses.model, set(self._is_zero_at_padding))
            path = as_file(part, scratch, "masks")
            path = runnable_original(path, part, provider, scratch).path
            self._session = Session(path, provider, exact=True)

    def real(self, feed: Feed) -> list[Array]:
        """Return each mask as [batch, frames], True at real ones."""
        masks = self._session.run(feed) if self._session else {}
        flags = ((each != 0) == self._is_zero_at_padding[name] for name, each in masks.items())
        return [each.reshape(len(each) if each.ndim > 1 else 1, -1) for each in flags]


def _computed_masks(analyses: Analyses) -> dict[str, bool]:
    blocks = analyses.assuming_fills_hide().blocks
    own = (e for e in blocks if e.has_padded_tokens and e.node.graph is analyses.model.graph)
    masks = (mask for block in own if (mask := block.bare_mask.hidden_keys))
    origins = (mask_origin(mask, analyses.main_facts) for mask in masks)
    return {str(value.name): is_zero for value, is_zero in origins if value.producer()}


def _part_that_gives(model: ir.Model, names: set[str]) -> ir.Model:
    part = copy_of(model)
    outputs = list(part.graph.outputs)
    part.graph.outputs.clear()
    part.graph.outputs.extend(v for node in part.graph for v in node.outputs if v.name in names)
    remove_unused(outputs)
    return part
