"""A prompt and then one token at a time, with the cache kept on the device."""

import statistics

import numpy as np
import onnxruntime
import torch

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.check import sessions
from onnx_sdpa_fuse.check.benchmark import median_milliseconds, milliseconds

from . import measure
from .measure import Row
from .variants import GENERATOR, PEERS, path_of

PROMPT, STEPS, WARM_UP_STEPS = 2048, 128, 8
_STEPS_IN_A_TURN = 8
# The fused model goes first, so that it gains nothing from a shape that another has used.
VARIANTS = ("fused", "unfused", *PEERS, "genai builder")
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
        torch.cuda.synchronize()
        self._mask = np.pad(
            measure.token_mask(batch, PROMPT, padding), ((0, 0), (0, STEPS)), constant_values=1
        )
        self._ids = np.random.default_rng(0).integers(0, GENERATOR["vocab_size"], self._mask.shape)
        self._turn = 0
        self._binding = None
        self.steps = []

    def prepared(self, past, total):
        """The run that takes the cache from `past` to `total` tokens."""
        binding = self._binding = self._native.io_binding()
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

        def run(options=None):
            sessions.attempt(lambda: self._native.run_with_iobinding(binding, options))
            binding.synchronize_outputs()

        return run

    def prefill(self):
        """The median time. Its memory is then given back, as all variants share the device."""
        run, options = self.prepared(0, PROMPT), onnxruntime.RunOptions()
        time = median_milliseconds(run)
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
        run(options)
        return time

    def step(self):
        past = PROMPT + len(self.steps)
        if sum(self.steps) < measure.PATIENCE:
            self.steps.append(milliseconds(self.prepared(past, past + 1)))

    def last_logits(self):
        return self._binding.get_outputs()[0].numpy()

    def _bind(self, bind, name, buffer, length):
        shape = buffer.shape if self._shares_buffer else (*buffer.shape[:2], length, _HEAD_SIZE)
        bind(name, "cuda", 0, np.float16, tuple(shape), buffer.data_ptr())


def _step_row(case, variant, loop, expected):
    steps = loop.steps[WARM_UP_STEPS:] or loop.steps
    median, is_whole = statistics.median(steps), len(loop.steps) == STEPS
    error = measure.error_of(expected, loop.last_logits()) if is_whole else None
    note = f"slowest step {max(steps) / median:.1f}x the median"
    return Row("generation", f"step, {case}", variant, median, error=error, note=note)


def _cell_rows(folder, batch, padding):
    case, loops, rows = f"batch {batch}, {padding}", {}, []
    for variant in VARIANTS:
        path = path_of(folder, "generator", "float16", variant)
        rows.append(row := Row("generation", f"prefill, {case}", variant))
        try:
            measure.check_made(path)
            session = sessions.Session(path, sessions.CUDA)
            loop = _Loop(session, batch, padding, shares_buffer=variant == "genai builder")
            row.milliseconds = loop.prefill()
            loop.step()
            loops[variant] = loop
        except FuseError as error:
            row.note = measure.brief(error)
    for start in range(1, STEPS, _STEPS_IN_A_TURN):
        for loop in loops.values():
            for _ in range(min(_STEPS_IN_A_TURN, STEPS - start)):
                loop.step()
    expected = loops["unfused"].last_logits()
    return rows + [_step_row(case, *each, expected) for each in loops.items()]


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
    for cell in _CELLS:
        yield from measure.in_new_process(_cell_rows, folder, *cell)
    yield from map(_reading_floor, (1, 8))
