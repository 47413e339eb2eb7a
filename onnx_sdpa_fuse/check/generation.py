"""A decoder's steps after a prompt, with its cache kept on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_sdpa_fuse.check.sessions import Feed, Session, attempt, onnxruntime
from onnx_sdpa_fuse.check.shared_cache import CacheLayout


class Generation:
    """Steps on one token. `layout` names the caches, whether or not this model shares them."""

    def __init__(
        self, session: Session, prompt: Feed, layout: CacheLayout, *, is_shared: bool
    ) -> None:
        self._session, self._layout, self._is_shared = session, layout, is_shared
        pasts = {each.past for each in layout.buffers}
        self._prompt = {name: array for name, array in prompt.items() if name not in pasts}
        self._batch, self._length = prompt[layout.mask].shape
        self._caches = session.on_device(
            {
                each.past: np.zeros(
                    (self._batch, each.heads, each.capacity if is_shared else 0, each.size),
                    np.float32,
                )
                for each in layout.buffers
            }
        )
        self._inputs: dict[str, Any] = {}
        self._binding = session.native.io_binding()

    def read_prompt(self) -> None:
        options = onnxruntime().RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")  # Only steps are captured.
        self._bind(self._session.on_device(self._prompt))
        self._run(options)

    def step(self) -> None:
        self._length += 1
        feed = {
            name: array[:, -1:] if array.ndim == 2 else array
            for name, array in self._prompt.items()
        }
        feed |= {
            name: np.full_like(each, self._length - 1)
            for name, each in feed.items()
            if "position" in name
        }
        width = self._layout.capacity if self._is_shared else self._length
        mask = np.arange(width or 0) < np.full((self._batch, 1), self._length)
        feed[self._layout.mask] = mask.astype(feed[self._layout.mask].dtype)
        if self._is_shared and self._inputs:
            for name, array in feed.items():
                self._inputs[name].update_inplace(np.ascontiguousarray(array))
        else:
            self._inputs = self._session.on_device(feed)
            self._bind(self._inputs)
        self._run(None)

    def _bind(self, inputs: Mapping[str, Any]) -> None:
        for name, value in {**inputs, **self._caches}.items():
            self._binding.bind_ortvalue_input(name, value)
        for name in self._session.outputs:
            if self._is_shared and name in self._layout.aliases:
                self._binding.bind_ortvalue_output(name, self._caches[self._layout.aliases[name]])
            else:
                self._binding.bind_output(name, self._session.device)

    def _run(self, options: Any) -> None:
        attempt(lambda: self._session.native.run_with_iobinding(self._binding, options))
        self._binding.synchronize_outputs()
        if not self._is_shared:
            outputs = dict(zip(self._session.outputs, self._binding.get_outputs(), strict=True))
            self._caches = {each.past: outputs[each.present] for each in self._layout.buffers}
