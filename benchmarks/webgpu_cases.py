"""The inputs on which the models of `webgpu_models` are timed, and what their exports answer."""

import re
from typing import NamedTuple

import numpy as np

from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running import sessions

from . import measure

# Rows and tokens. A model with fewer positions gets fewer tokens.
_BATCHES = {"minilm": [(1, 32), (16, 256)], "bert": [(8, 512)]}


class Case(NamedTuple):
    title: str
    feed: dict  # Whatever any variant may ask for. Caches are under their `cache_slot`.
    expected: np.ndarray


def cache_slot(name):
    """Return the layer and the role of a cache, however it is named; else None."""
    found = re.search(r"\.(\d+)\b.*\.(key|value)s?$", name)
    return found and found.groups()


def _decoder_feed(ids, past, total):
    return {
        "input_ids": ids[:, past:total],
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
        "past_sequence_length": np.array([past]),
        # The graph that is built by hand takes these instead.
        "last_keys": np.array([total - 1], np.int32),
        "total": np.array([total], np.int32),
    }


def _decoder_cases(export, config, random):
    """The step starts from the export's own cache, so a variant need not serve the prompt too."""
    prompt = config["max_position_embeddings"] * 8 // 9
    ids = random.integers(config["vocab_size"], size=(1, prompt + 1))
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_dim"]), np.float32)
    names = [each.name for each in export.native.get_inputs()]
    caches = {slot: empty for slot in map(cache_slot, names) if slot}
    for title, past, total in (("prompt", 0, prompt), ("step", prompt, prompt + 1)):
        feed = _decoder_feed(ids, past, total) | caches
        outputs = export.run({name: feed[cache_slot(name) or name] for name in names})
        yield Case(title, feed, outputs.pop("logits"))
        caches = {cache_slot(name): array for name, array in outputs.items()}


def _encoder_feeds(name, export, config, random):
    if name not in _BATCHES:
        (signal,) = export.native.get_inputs()
        yield "batch 1", {signal.name: random.standard_normal((1, *signal.shape[1:]), np.float32)}
    for rows, tokens in _BATCHES.get(name, ()):
        shape = rows, min(tokens, config["max_position_embeddings"])
        padding = "unpadded" if rows == 1 else "padded"
        ids = random.integers(config["vocab_size"], size=shape)
        mask = measure.token_mask(*shape, padding)
        yield f"{rows} × {shape[1]} {padding}", {"input_ids": ids, "attention_mask": mask}


def cases_of(name, source, config):
    """`source` is the float32 export. It runs on the CPU."""
    export, random = sessions.Session(source, HOST, exact=True), np.random.default_rng(0)
    if config["model_type"] == "llama":
        return list(_decoder_cases(export, config, random))
    feeds = _encoder_feeds(name, export, config, random)
    return [Case(title, feed, export.run(feed)["output"]) for title, feed in feeds]
