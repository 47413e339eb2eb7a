"""A decoder's steps after a prompt, with its cache kept on the device."""

from typing import Any

import numpy as np

from onnx_sdpa_fuse.check.running.sessions import Feed, Session, attempt, onnxruntime
from onnx_sdpa_fuse.check.running.shared_cache import CacheLayout
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH


class Generation:
    """Steps on one token. `layout` names the caches, whether or not this model shares them.

    The pasts in `prompt` stand for tokens that came before it, as after an encoder-decoder's
    first step. Only their length matters.
    """

    def __init__(
        self, session: Session, prompt: Feed, layout: CacheLayout, *, is_shared: bool
    ) -> None:
        self._session, self._layout, self._is_shared = session, layout, is_shared
        self.batch, self.length = layout.real_tokens(prompt).shape
        feed = layout.shared(prompt) if is_shared else dict(prompt)
        self._caches = session.on_device(
            {each.past: feed.pop(each.past) for each in layout.buffers}
        )
        self._prompt = feed
        self._inputs = session.on_device(feed)
        self._is_bound = False
        self._binding = session.native.io_binding()
        self._wait = session.waiting_for(self._binding)

    def read_prompt(self) -> None:
        options = onnxruntime().RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")  # Only steps are captured.
        self._bind()
        self._run(options)

    def step(self) -> None:
        feed = self._next_feed()
        self.length += 1
        if self._is_bound:
            for name, array in feed.items():
                self._inputs[name].update_inplace(np.ascontiguousarray(array))
        else:
            self._inputs |= self._session.on_device(feed)
            self._bind()
            self._is_bound = self._is_shared
        self._run(None)

    def _next_feed(self) -> Feed:
        """Return the inputs that change from step to step. The encoder's stay where they are."""
        layout, prompt = self._layout, self._prompt
        feed = {layout.tokens: prompt[layout.tokens][:, -1:]}
        feed |= {
            name: np.full_like(prompt[name][..., -1:], self.length) for name in layout.positions
        }
        if PAST_LENGTH in prompt:
            feed[PAST_LENGTH] = np.full_like(prompt[PAST_LENGTH], self.length)
        if layout.mask is not None:
            width = layout.buffers[0].capacity if self._is_shared else self.length + 1
            mask = np.arange(width) <= np.full((self.batch, 1), self.length)
            feed[layout.mask] = mask.astype(prompt[layout.mask].dtype)
        return self._session.suited(feed)

    def _bind(self) -> None:
        for name, value in {**self._inputs, **self._caches}.items():
            self._binding.bind_ortvalue_input(name, value)
        for name in self._session.outputs:
            if self._is_shared and name in self._layout.aliases:
                self._binding.bind_ortvalue_output(name, self._caches[self._layout.aliases[name]])
            else:
                self._binding.bind_output(name, self._session.provider.memory)

    def _run(self, options: Any) -> None:
        attempt(lambda: self._session.native.run_with_iobinding(self._binding, options))
        self._wait()
        if not self._is_shared:
            outputs = dict(zip(self._session.outputs, self._binding.get_outputs(), strict=True))
            self._caches = {each.past: outputs[each.present] for each in self._layout.buffers}
