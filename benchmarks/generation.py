"""A prompt and then one token at a time, with the cache kept on the device."""

import statistics
from typing import NamedTuple

import numpy as np
import torch

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.running import sessions
from onnx_sdpa_fuse.check.timing.benchmark import median_milliseconds, milliseconds

from . import measure
from .measure import Row
from .subjects import DECODERS
from .variants import ONE_ROW, STEPS, path_of

_STEPS_IN_A_TURN = 8
_CELLS = (
    *((subject, batch, "unpadded") for subject in DECODERS for batch in (1, 8)),
    ("smollm2", 8, "left-padded"),
)
_WITHOUT_CUDNN = {"sdpa_kernel": 19}


class Way(NamedTuple):
    """A model, and how it is run."""

    variant: str
    shares_buffer: bool = False
    is_captured: bool = False

    def __str__(self):
        return self.variant + ", CUDA graph" * self.is_captured


# Ours go first, so that they gain nothing from a shape that another has used.
WAYS = (
    Way("default"),
    Way("layers"),
    Way("layers shared-cache", shares_buffer=True),
    Way("layers shared-cache", shares_buffer=True, is_captured=True),
    Way("fast shared-cache", shares_buffer=True, is_captured=True),
    Way("fast shared-cache steady", shares_buffer=True, is_captured=True),
    Way(ONE_ROW, shares_buffer=True, is_captured=True),
    Way("unfused"),
    Way("by hand"),
    Way("by hand", shares_buffer=True, is_captured=True),
    Way("genai builder", shares_buffer=True, is_captured=True),
)


def needed(provider, wants):
    ways = ((name, way.variant) for name in DECODERS for way in WAYS)
    return [(name, "float16", variant) for name, variant in ways if wants(name, variant)]


class _Loop:
    """A growing cache lies in two buffers that take turns, so that no step allocates."""

    def __init__(self, session, way, decoder, batch, padding):
        self._native, self._way, self._decoder = session.native, way, decoder
        self._names = {each.name for each in self._native.get_inputs()}
        self._layers = [name.removeprefix("present") for name in session.outputs[1:]]
        self._capacity = decoder.prompt + STEPS
        shape = (2, len(self._layers), batch, decoder.kv_heads, self._capacity, decoder.head_size)
        self._buffers = torch.zeros(shape, dtype=torch.float16, device="cuda")
        prompt = measure.token_mask(batch, decoder.prompt, padding)
        self._mask = np.pad(prompt, ((0, 0), (0, STEPS)), constant_values=1)
        self._ids = np.random.default_rng(0).integers(0, decoder.vocabulary, self._mask.shape)
        self._turn, self._inputs, self._binding, self.logits = 0, {}, None, None
        self.steps, self.last_run = [], None

    def _feed(self, past, total):
        width = self._capacity if self._way.is_captured and past else total
        feed = {
            "input_ids": self._ids[:, past:total],
            "attention_mask": (self._mask * (np.arange(self._capacity) < total))[:, :width],
            "position_ids": np.maximum(self._mask.cumsum(1) - 1, 0)[:, past:total],
            "last_keys": np.full(len(self._ids), total - 1, np.int32),
            "total": np.array([width], np.int32),
        }
        return {name: torch.from_numpy(feed[name].copy()) for name in feed.keys() & self._names}

    def _bind_all(self, feed, past, total):
        binding = self._binding = self._native.io_binding()
        self._inputs = {
            name: each if name == "total" else each.cuda() for name, each in feed.items()
        }
        for name, tensor in self._inputs.items():
            measure.bind_tensor(binding.bind_input, name, tensor)
        shape = len(self._ids), total - past, self._decoder.vocabulary
        self.logits = torch.empty(shape, dtype=torch.float16, device="cuda")
        measure.bind_tensor(binding.bind_output, "logits", self.logits)
        source, self._turn = self._turn, 0 if self._way.shares_buffer else 1 - self._turn
        for at, layer in enumerate(self._layers):
            for bind, name, buffer, length in (
                (binding.bind_input, f"past_key_values{layer}", self._buffers[source, at], past),
                (binding.bind_output, f"present{layer}", self._buffers[self._turn, at], total),
            ):
                grown = (*buffer.shape[:2], length, buffer.shape[3])
                measure.bind_tensor(bind, name, buffer, None if self._way.shares_buffer else grown)

    def _prepared(self, past, total):
        """The run that takes the cache from `past` to `total` tokens."""
        feed, options = self._feed(past, total), None if past else measure.uncaptured()
        if self._way.is_captured and self.steps:
            for name, tensor in feed.items():
                self._inputs[name].copy_(tensor)
        else:
            self._bind_all(feed, past, total)
        torch.cuda.synchronize()

        def run():
            sessions.attempt(lambda: self._native.run_with_iobinding(self._binding, options))
            self._binding.synchronize_outputs()

        return run

    def prompt(self):
        return self._prepared(0, self._decoder.prompt)

    def step(self):
        past = self._decoder.prompt + len(self.steps)
        if sum(self.steps) < measure.PATIENCE:
            self.last_run = self._prepared(past, past + 1)
            self.steps.append(milliseconds(self.last_run))


def _session(folder, subject, way):
    settings = {"enable_cuda_graph": 1} if way.is_captured else {}
    settings |= _WITHOUT_CUDNN if way == Way("by hand") else {}
    path = path_of(folder, subject, "float16", way.variant)
    return measure.open_session(path, CUDA, **settings)


def _step_row(case, way, loop, unfused):
    steps = loop.steps[_STEPS_IN_A_TURN:] or loop.steps
    row = Row("generation", f"step, {case}", str(way), statistics.median(steps))
    # A slow loop stops early, and its last logits are then those of another step.
    if len(loop.steps) == len(unfused.steps) and way.variant != "by hand":
        row.error = measure.error_of(*(each.logits.cpu().numpy() for each in (unfused, loop)))
    row.kernels = measure.launches_of(loop.last_run)
    return row


def _cell_rows(case, loops):
    prompts = {}
    for way, loop in loops.items():
        try:
            (run := loop.prompt())()
            prompts[way] = run
        except FuseError as error:
            yield Row("generation", f"prefill, {case}", str(way), note=measure.brief(error))
    for way, time in measure.in_turns(prompts).items():
        kernels = measure.launches_of(prompts[way])
        yield Row("generation", f"prefill, {case}", str(way), time, kernels=kernels)
    for _ in range(STEPS // _STEPS_IN_A_TURN):
        for way in prompts:
            for _ in range(_STEPS_IN_A_TURN):
                loops[way].step()
    yield from (_step_row(case, way, loops[way], loops[Way("unfused")]) for way in prompts)


def _reading_floor(case, decoder, batch):
    """The time to read the weights and the cache once, at the speed of a sum on this device."""
    layers, width, kv_width = decoder.layers, decoder.width, decoder.kv_heads * decoder.head_size
    weights = width * (layers * (2 * width + 2 * kv_width + 3 * decoder.inner) + decoder.vocabulary)
    cache = layers * 2 * batch * kv_width * (decoder.prompt + STEPS // 2)
    data = torch.zeros((weights + cache) // 2, dtype=torch.float32, device="cuda")
    time = median_milliseconds(lambda: data.sum().item())
    return Row("generation", f"step, {case}", "reading alone", time)


def _memory_row(folder, subject, way):
    """With no provider option, after a prompt and some steps. The cache is the caller's."""
    decoder = DECODERS[subject]
    before, own = measure.used_mib(CUDA), torch.cuda.memory_reserved()
    loop = _Loop(_session(folder, subject, way), way, decoder, 1, "unpadded")
    loop.prompt()()
    for _ in range(3):
        loop.step()
    peak = measure.used_mib(CUDA) - before - (torch.cuda.memory_reserved() - own) // 2**20
    return Row("generation", f"memory, {subject}", str(way), peak_mib=peak)


def _prepared(folder, ways, job):
    subject, batch, padding = job
    case, loops, failures = f"{subject}, batch {batch}, {padding}", {}, []
    for way in (each for each in ways if batch == 1 or each.variant != ONE_ROW):
        try:
            loops[way] = _Loop(_session(folder, subject, way), way, DECODERS[subject], *job[1:])
        except FuseError as error:
            failures.append(Row("generation", f"step, {case}", str(way), note=measure.brief(error)))

    def rows():
        yield from (*failures, *_cell_rows(case, loops))
        yield _reading_floor(case, DECODERS[subject], batch)
        if job == ("smollm2", 1, "unpadded"):
            weighed = (Way("unfused"), Way("default"), Way("layers"))
            yield from (_memory_row(folder, subject, way) for way in weighed if way in loops)

    return rows


def run(folder, provider, wants):
    ways = {name: [way for way in WAYS if wants(name, way.variant)] for name in DECODERS}
    jobs = [(folder, ways[cell[0]], cell) for cell in _CELLS if ways[cell[0]]]
    return measure.side_by_side(_prepared, jobs)
