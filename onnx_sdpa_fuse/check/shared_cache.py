"""Run a model with a shared cache on the inputs of its original, and as its original answers."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.check.sessions import Feed
from onnx_sdpa_fuse.interface.buffers import find_shared_cache

Run: TypeAlias = Callable[[Feed], Feed]


class CacheLayout:
    """For a model without a shared cache, this changes nothing."""

    def __init__(self, model: ir.Model) -> None:
        shared = find_shared_cache(model)
        self.buffers = shared.buffers if shared else []
        self.capacity = shared.capacity if shared else None
        self.mask = str(shared.fill_inputs[0].name) if shared else ""

    @property
    def aliases(self) -> dict[str, str]:
        return {each.present: each.past for each in self.buffers}

    def fits(self, feed: Feed) -> bool:
        return self.capacity is None or feed[self.mask].shape[1] <= self.capacity

    def around(self, run: Run) -> Run:
        return (lambda feed: self._grown(run(self.shared(feed)), feed)) if self.buffers else run

    def shared(self, feed: Feed) -> Feed:
        """Batches of two get the mask that fills the capacity, and others the growing one."""
        if not self.buffers:
            return feed
        mask, shared = feed[self.mask], dict(feed)
        for buffer in self.buffers:
            past = feed[buffer.past]
            shared[buffer.past] = np.zeros(
                (len(past), buffer.heads, buffer.capacity, buffer.size), past.dtype
            )
            for row, real in enumerate(mask[:, : past.shape[2]] != 0):
                shared[buffer.past][row, :, : real.sum()] = past[row][:, real]
        if len(mask) == 2 and mask[:, -1].any():
            shared[self.mask] = np.pad(
                mask, ((0, 0), (0, self.buffers[0].capacity - mask.shape[1]))
            )
        return shared

    def _grown(self, outputs: Feed, feed: Feed) -> Feed:
        mask = feed[self.mask] != 0
        for buffer in self.buffers:
            held = outputs[buffer.present]
            grown = np.zeros((len(mask), buffer.heads, mask.shape[1], buffer.size), held.dtype)
            for row, real in enumerate(mask):
                grown[row][:, real] = held[row, :, : real.sum()]
            outputs[buffer.present] = grown
        return outputs
