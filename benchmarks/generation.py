"""A prompt and then one token at a time, with the cache kept on the device."""

import statistics

import numpy as np
import onnxruntime
import torch

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.runtime import sessions
from onnx_sdpa_fuse.runtime.benchmark import median_milliseconds, milliseconds

from . import measure
from .measure import Row
from .variants import GENERATOR, path_of
from .whole import PEERS

PROMPT, STEPS, WARM_UP_STEPS = 2048, 128, 8
VARIANTS = ("unfused", "fused", *PEERS, "genai builder")
_CELLS = ((1, "unpadded"), (8, "unpadded"), (8, "left-padded"))
_HEAD_SIZE = GENERATOR["hidden_size"] // GENERATOR["num_attention_heads"]


def needed(provider):
    return [("generator", "float16", variant) for variant in VARIANTS]


class _Loop:
    """The caches lie in two buffers that take turns, so that no step allocates."""

    def __init__(self, session, batch, padding, shares_buffer):
        self._native, self._batch, self._shares_buffer = session.native, batch, shares_buffer
        self._names = [each.name for each in self._native.get_inputs()]
        self._layers = [
            name.removeprefix("present") for name in session.outputs if name.startswith("present")
        ]
        shape = (
            2,
            len(self._layers),
            batch,
            GENERATOR["num_key_value_heads"],
            PROMPT + STEPS,
            _HEAD_SIZE,
        )
        self._buffers = torch.zeros(shape, dtype=torch.float16, device="cuda")
        self._mask = np.pad(
            measure.token_mask(batch, PROMPT, padding), ((0, 0), (0, STEPS)), constant_values=1
        )
        self._ids = np.random.default_rng(0).integers(0, GENERATOR["vocab_size"], self._mask.shape)
        self._turn = 0
        self.binding = None

    def prepared(self, past, total):
        """The run that takes the cache from `past` to `total` tokens."""
        binding = self.binding = self._native.io_binding()
        positions = np.maximum(self._mask.cumsum(1) - 1, 0)
        feed = {
            "input_ids": self._ids[:, past:total],
            "attention_mask": self._mask[:, :total],
            "position_ids": positions[:, past:total],
        }
        for name in feed.keys() & self._names:
            binding.bind_ortvalue_input(
                name, onnxruntime.OrtValue.ortvalue_from_numpy(feed[name].copy(), "cuda", 0)
            )
        binding.bind_output("logits", "cuda")
        source, self._turn = self._turn, 0 if self._shares_buffer else 1 - self._turn
        for at, layer in enumerate(self._layers):
            self._bind(
                binding.bind_input, f"past_key_values{layer}", self._buffers[source, at], past
            )
            self._bind(binding.bind_output, f"present{layer}", self._buffers[self._turn, at], total)

        def run():
            sessions.attempt(lambda: self._native.run_with_iobinding(binding))
            binding.synchronize_outputs()

        return run

    def _bind(self, bind, name, buffer, length):
        shape = buffer.shape if self._shares_buffer else (*buffer.shape[:2], length, _HEAD_SIZE)
        bind(name, "cuda", 0, np.float16, tuple(shape), buffer.data_ptr())


def _rows(path, variant, expected):
    session = sessions.Session(path, sessions.CUDA)
    for batch, padding in _CELLS:
        loop = _Loop(session, batch, padding, shares_buffer=variant == "genai builder")
        case = f"batch {batch}, {padding}"
        yield Row(
            "generation", f"prefill, {case}", variant, median_milliseconds(loop.prepared(0, PROMPT))
        )
        steps = []
        for past in range(PROMPT, PROMPT + STEPS):
            steps.append(milliseconds(loop.prepared(past, past + 1)))
            if sum(steps) > 4000:
                break  # It builds a cuDNN plan for each step; the rest would show nothing new.
        logits, steps = loop.binding.get_outputs()[0].numpy(), steps[WARM_UP_STEPS:] or steps
        is_whole = past == PROMPT + STEPS - 1
        error = measure.error_of(expected.setdefault(case, logits), logits) if is_whole else None
        note = f"slowest step {max(steps) / statistics.median(steps):.1f}x the median"
        yield Row(
            "generation", f"step, {case}", variant, statistics.median(steps), error=error, note=note
        )


def _reading_floor(batch):
    """The time to read the weights and the cache once, at the speed of a sum on this device."""
    width, inner, layers = (
        GENERATOR[k] for k in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    kv_width = GENERATOR["num_key_value_heads"] * _HEAD_SIZE
    weights = (
        layers * width * (2 * width + 2 * kv_width + 3 * inner) + width * GENERATOR["vocab_size"]
    )
    cache = layers * 2 * batch * kv_width * (PROMPT + STEPS // 2)
    data = torch.zeros((weights + cache) // 2, dtype=torch.float32, device="cuda")
    return Row(
        "generation",
        f"step, batch {batch}, unpadded",
        "reading alone",
        median_milliseconds(lambda: data.sum().item()),
    )


def run(folder, provider):
    expected = {}
    for variant in VARIANTS:
        path = path_of(folder, "generator", "float16", variant)
        try:
            measure.check_made(path)
            yield from _rows(path, variant, expected)
        except FuseError as error:
            yield Row("generation", "any further cell", variant, note=measure.brief(error))
    yield from map(_reading_floor, (1, 8))
