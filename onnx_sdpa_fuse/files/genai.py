"""The genai_config.json with which onnxruntime-genai runs a decoder that has a shared cache."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError, UnprovenError
from onnx_sdpa_fuse.interface.buffers import SharedCache
from onnx_sdpa_fuse.interface.description import Interface
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

NAME = "genai_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def configuration(model: ir.Model, source: Path) -> str:
    """For the converted `model`. Raises `UnprovenError` if onnxruntime-genai cannot describe it."""
    analyses = analyses_of(model)
    shared = analyses.interface.shared_cache
    assert shared is not None
    buffers, heads, logits = shared.buffers, shared.query_heads, model.graph.outputs[0]
    vocabulary = (analyses.main_facts.raw(logits).shape or (None,))[-1]
    if len({each[2:] for each in buffers}) > 1 or not isinstance(vocabulary, int):
        raise UnprovenError("its layers differ in shape, or its first output is no logits")
    decoder = {
        "filename": source.name,
        "session_options": {"provider_options": []},
        "num_hidden_layers": len(buffers) // 2,
        "num_attention_heads": heads,
        "num_key_value_heads": buffers[0].heads,
        "head_size": buffers[0].size,
        "hidden_size": heads * buffers[0].size,
        "inputs": _token_inputs(analyses.interface, shared)
        | _patterns("past", [each.past for each in buffers]),
        "outputs": {"logits": logits.name}
        | _patterns("present", [each.present for each in buffers]),
    }
    capacity = buffers[0].capacity
    sizes = {"type": "decoder", "context_length": capacity, "vocab_size": vocabulary}
    search = {"max_length": capacity, "past_present_share_buffer": True}
    whole = {"model": sizes | _token_ids(source.parent) | {"decoder": decoder}, "search": search}
    return json.dumps(whole, indent=2) + "\n"


def is_for_a_shared_cache(model: Path) -> bool:
    """Whether an earlier run has left its configuration for the file `model`."""
    path = model.with_name(NAME)
    text = path.read_bytes() if path.is_file() else b""
    marks = ('"type": "decoder"', f'"filename": {json.dumps(model.name)}')
    return all(mark.encode() in text for mark in marks)


def _token_inputs(interface: Interface, shared: SharedCache) -> dict[str, str]:
    mask, pasts = shared.fill_inputs[0], {each.past for each in shared.buffers}
    others = [each for each in interface.inputs if each is not mask and each.name not in pasts]
    found = {
        "position_ids" if each in interface.positions else "input_ids": str(each.name)
        for each in others
    }
    if len(found) < len(others) or "input_ids" not in found:
        names = ", ".join(str(each.name) for each in others)
        raise UnprovenError(f"it does not know how to fill the inputs {names}")
    return found | {"attention_mask": str(mask.name)}


def _patterns(side: str, names: list[str]) -> dict[str, str]:
    """With %d for the number of the layer."""
    found = {}
    for part, own in (("key", names[::2]), ("value", names[1::2])):
        found[f"{side}_{part}_names"] = pattern = own[0].replace("0", "%d", 1)
        if own != [pattern.replace("%d", str(layer)) for layer in range(len(own))]:
            raise UnprovenError("its caches are not numbered by layer")
    return found


def _token_ids(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path in (folder / name for name in ("config.json", "generation_config.json")):
        try:
            settings = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise FuseError(f"cannot read {path}: {error}") from error
        found |= {name: settings[name] for name in _TOKEN_IDS if settings.get(name) is not None}
    if "eos_token_id" not in found:
        raise UnprovenError("no config.json beside it gives an eos_token_id")
    end = int(np.ravel(found["eos_token_id"])[0])
    return {"bos_token_id": end, "pad_token_id": end} | found
