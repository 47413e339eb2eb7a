"""Run a model with a shared cache on the inputs of its original, and as its original answers."""

from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH, find_first_step_buffers, find_shared_cache
from onnx_sdpa_fuse.interface.hints import with_hints
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

Run: TypeAlias = Callable[[Feed], Feed]


class CacheLayout:
    """Translates between a growing cache and the buffers of `model`, if it has any."""

    def __init__(self, model: ir.Model) -> None:
        shared = find_shared_cache(model)
        self.buffers = shared.buffers if shared else []
        self.capacity = shared.capacity if shared else None
        self.takes_chunks = shared is None or shared.takes_chunks
        self._takes_padded_chunks = shared is None or shared.takes_padded_chunks
        self._keeps_padding = shared is not None and shared.keeps_padding
        self._window = shared.window if shared else None
        self.mask: str | None = None
        self.tokens, self.positions = "", list[str]()
        self._reads_positions = False  # Whether they help to tell where the mask ends.
        if shared is not None:
            analyses = analyses_of(model)
            interface = with_hints(analyses.interface, analyses.main_facts)
            mask = interface.cache_mask
            self.mask = None if mask is None else str(mask.name)
            self.tokens = str(interface.tokens.name)
            self.positions = [str(each.name) for each in interface.positions]
            self._reads_positions = any(each in shared.fill_inputs for each in interface.positions)
        self._shapes = {str(value.name): value.shape for value in model.graph.inputs}
        # The outputs of a first step that are filled up to a capacity.
        self._started = {str(e.name): e.shape for e in find_first_step_buffers(model)}
        for shape in filter(None, self._started.values()):
            self.capacity = cast(int, shape[2])

    @property
    def aliases(self) -> dict[str, str]:
        return {each.present: each.past for each in self.buffers}

    def real_tokens(self, feed: Feed) -> Array:
        """Return [batch, past + new], true at the real tokens."""
        if self.mask is not None:
            return np.asarray(feed[self.mask] != 0)
        batch, _, past, _ = feed[self.buffers[0].past].shape
        return np.ones((batch, past + feed[self.tokens].shape[1]), bool)

    def _held(self, feed: Feed) -> Array:
        """Return [batch, past + new], true at the tokens that the buffers hold after the run."""
        real = self.real_tokens(feed)
        return np.ones_like(real) if self._keeps_padding else real

    def fits(self, feed: Feed) -> bool:
        """Whether the converted model is meant to take these inputs of its original."""
        if not self.buffers:
            return True
        real, past = self.real_tokens(feed), feed[self.buffers[0].past].shape[2]
        (batch, total), capacity = real.shape, self.buffers[0].capacity
        declared = list(self._shapes[self.tokens] or ())
        is_batch_chunk = batch > 1 and past > 0 and not self.takes_chunks
        is_padded_chunk = past > 0 and not (self._takes_padded_chunks or real[:, past:].all())
        if total - past > 1 and (is_batch_chunk or is_padded_chunk or declared[1:2] == [1]):
            return False
        seen = real.cumsum(1)
        if total > (self._window or total) and (~real & (seen > 0) & (seen < seen[:, -1:])).any():
            return False
        if self.mask and declared[:1] == [1] and total - past == capacity:
            return False
        # A run without a real token cannot be told from an earlier one whose mask is filled up.
        return bool(total <= capacity and real[:, past:].any())

    def around(self, run: Run) -> Run:
        """Return a run that takes and gives growing caches."""
        return (lambda feed: self._grown(run(self.shared(feed)), feed)) if self.buffers else run

    def shared(self, feed: Feed) -> Feed:
        """Return `feed` with buffers for its pasts."""
        if not self.buffers:
            return feed
        mask, shared = self.real_tokens(feed), dict(feed)
        for buffer in self.buffers:
            past = feed[buffer.past]
            shared[buffer.past] = np.zeros(
                (len(past), buffer.heads, buffer.capacity, buffer.size), past.dtype
            )
            for row, real in enumerate(self._held(feed)[:, : past.shape[2]]):
                shared[buffer.past][row, :, : real.sum()] = past[row][:, real]
        if PAST_LENGTH in self._shapes:
            shared[PAST_LENGTH] = np.array([past.shape[2]], np.int64)
        # Batches of two get the mask that is filled up, where the model can tell its end.
        if self.mask and len(mask) == 2 and (mask[:, -1].any() or self._reads_positions):
            room = self.buffers[0].capacity - mask.shape[1]
            shared[self.mask] = np.pad(feed[self.mask], ((0, 0), (0, room)))
        return shared

    def _grown(self, outputs: Feed, feed: Feed) -> Feed:
        mask = self._held(feed)
        for buffer in self.buffers:
            held = outputs[buffer.present]
            grown = np.zeros((len(mask), buffer.heads, mask.shape[1], buffer.size), held.dtype)
            for row, real in enumerate(mask):
                grown[row][:, real] = held[row, :, : real.sum()]
            outputs[buffer.present] = grown
        return outputs

    def trimmed(self, actual: Feed, expected: Feed) -> Feed:
        """Return the outputs of a first step without the zeros that fill its buffers up."""
        started = (name for name in self._started if name in expected and name in actual)
        return actual | {name: actual[name][:, :, : expected[name].shape[2]] for name in started}


def layout_between(original: ir.Model, fused: ir.Model) -> CacheLayout:
    """A cache that the original shares already needs no translating."""
    layout = CacheLayout(fused)
    if find_shared_cache(original):
        layout.buffers = []
    return layout
