"""The genai_config.json with which onnxruntime-genai runs a decoder that has a shared cache."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.files.settings import read_settings
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.edit import remove_unused
from onnx_sdpa_fuse.graph.queries import input_with_role, kind
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES
from onnx_sdpa_fuse.interface.buffers import SharedCache, find_shared_cache
from onnx_sdpa_fuse.interface.hints import LikelyInterface, with_hints
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.symbolic import sizes

NAME = "genai_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FEW_TOKENS = 1024  # Logits that never cover more than this are those of the last few.
_STATE_KINDS = {operators.CAUSAL_CONV: "conv", operators.DELTA_NET: "recurrent"}
_NUMBER = re.compile("[0-9]+")
_UNNUMBERED = "its caches are not numbered by layer"
_UNEQUAL_PROMPTS = "In onnxruntime-genai, a batch of prompts of unequal length"


class Configuration(NamedTuple):
    text: str
    warnings: list[str]  # Each names a way of using onnxruntime-genai that the model cannot serve.
    has_positions: bool
    counts_padding: bool  # In a window, a bias or a state. genai's would change a row's result.


def configuration(model: ir.Model, source: Path, provider: Provider, name: str) -> Configuration:
    """Describe the converted `model`, whose file has the `name`.

    Raises `UnprovenError` if onnxruntime-genai cannot run it.
    """
    analyses = analyses_of(model)
    interface, logits = with_hints(analyses.interface, analyses.main_facts), model.graph.outputs[0]
    shared = interface.shared_cache
    assert shared is not None
    buffers, first = shared.buffers, shared.buffers[0]
    inputs = _token_inputs(interface, shared)
    vocabulary = _vocabulary(logits, interface.tokens, analyses.main_facts)
    if any((each.heads, each.size) != (first.heads, first.size) for each in buffers):
        raise UnprovenError("its layers differ in shape")
    captures = str(int(analyses.capture_blocker(provider) is None))
    settings = dict.fromkeys(provider.capture_options, captures)
    providers = [] if provider == HOST else [{provider.memory: settings}]
    decoder = {
        "filename": name,
        "session_options": {"provider_options": providers},
        **_layers(shared),
        "num_attention_heads": shared.query_heads,
        "num_key_value_heads": first.heads,
        "head_size": first.size,
        "hidden_size": shared.query_heads * first.size,
        "inputs": inputs | _patterns(shared, "past"),
        "outputs": {"logits": logits.name} | _patterns(shared, "present"),
    }
    described = {"type": "decoder", "context_length": shared.capacity, "vocab_size": vocabulary}
    search = {"max_length": shared.capacity, "past_present_share_buffer": True}
    whole = {
        "model": described | _token_ids(source.parent, vocabulary) | {"decoder": decoder},
        "search": search,
    }
    is_batched = analyses.main_facts.shape(interface.tokens)[0] != 1
    counts_padding = is_batched and (shared.counts_padding or _needs_one_row(shared))
    text = json.dumps(whole, indent=2) + "\n"
    return Configuration(text, list(_warnings(shared)), "position_ids" in inputs, counts_padding)


def own_name(model: Path) -> str:
    """The name of the file that stands in for a `model` that genai's padding would mislead."""
    return f"{model.stem}.genai{model.suffix}"


def with_windows_of_real_tokens(model: ir.Model) -> ir.Model:
    """Return a copy that genai's padding cannot mislead.

    It lacks the biases that make its windows count padding, or else takes no batch.
    """
    copy = copy_of(model)
    shared = find_shared_cache(copy)
    if shared is not None and _needs_one_row(shared):
        for value in (each for each in copy.graph.inputs if each.shape):
            value.shape = ir.Shape([1, *list(value.shape or ())[1:]])
        return copy
    for node in (each for each in copy.graph if kind(each) == operators.GROUP_QUERY):
        if (bias := input_with_role(node, "attention_bias")) is not None:
            node.replace_input_with(node.inputs.index(bias), None)
            remove_unused([bias])
    return copy


def _needs_one_row(shared: SharedCache) -> bool:
    """genai pads a batch on the right, and those tokens would pass through a state or a bias."""
    return bool(shared.states) or shared.keeps_padding


def _vocabulary(logits: ir.Value, tokens: ir.Value, facts: Facts) -> int:
    """It binds logits for each new token, or for the last if that 1 is declared."""
    length, shape = facts.shape(tokens)[1], facts.raw(logits).shape or ()
    if isinstance(length, int):
        raise UnprovenError("it reads a prompt in one run, and this model takes a fixed length")
    if len(shape) != 3 or not isinstance(shape[2], int) or logits.dtype not in PRECISIONS:
        raise UnprovenError("its first output is no logits of batch by tokens by vocabulary")
    is_cut = shape[1] != length and sizes.at_most(shape[1], _FEW_TOKENS)
    if is_cut and list(logits.shape or ())[1:2] != [1]:
        raise UnprovenError("its logits are neither for each token, nor declared to be for one")
    return shape[2]


def _warnings(shared: SharedCache) -> Iterator[str]:
    """It pads a batch on the right, so the shorter rows have padding between real tokens."""
    if _needs_one_row(shared):
        yield "In onnxruntime-genai, it takes one prompt at a time: padding would change results."
    elif shared.window is not None:
        yield f"{_UNEQUAL_PROMPTS} gives NaN once it passes the window of {shared.window:,} tokens."


def is_for_a_shared_cache(model: Path) -> bool:
    """Whether an earlier run has left its configuration for the file `model`."""
    try:
        described = read_settings(model.with_name(NAME)).get("model")
    except UnprovenError:
        return False
    decoder = described.get("decoder") if isinstance(described, dict) else None
    if not (isinstance(described, dict) and isinstance(decoder, dict)):
        return False
    return (described.get("type"), decoder.get("filename")) == ("decoder", model.name)


def _token_inputs(interface: LikelyInterface, shared: SharedCache) -> dict[str, str]:
    mask, tokens = interface.cache_mask, interface.tokens
    if mask is None:
        raise UnprovenError("it tells how full a cache is through a mask, which this model lacks")
    if tokens.dtype in PRECISIONS:
        raise UnprovenError(
            f"it feeds token ids, and this model takes embeddings as '{tokens.name}'"
        )
    found = {"input_ids": tokens, "attention_mask": mask}
    if interface.positions:
        found["position_ids"] = interface.positions[0]
    filled = {each.name for each in found.values()} | {each.past for each in shared.buffers}
    filled |= {each.past.name for each in shared.states}
    if others := [str(each.name) for each in interface.inputs if each.name not in filled]:
        raise UnprovenError(f"it does not know how to fill the inputs {', '.join(others)}")
    for role, each in found.items():
        if each.dtype not in INDEX_TYPES or len(each.shape or ()) != 2:
            raise UnprovenError(f"it gives {role} as rows of int32 or int64, unlike '{each.name}'")
    if found.get("position_ids", mask).dtype != mask.dtype:
        raise UnprovenError("it needs the mask and the positions in one type")
    return {role: str(value.name) for role, value in found.items()}


def _names(shared: SharedCache, side: str) -> dict[str, list[str]]:
    """Return the names of the pasts or the presents, by genai's word for their kind."""
    names: dict[str, list[str]] = defaultdict(list)
    for part, buffer in zip(itertools.cycle(("key", "value")), shared.buffers):
        names[part].append(buffer.past if side == "past" else buffer.present)
    for state in shared.states:
        value = state.past if side == "past" else state.present
        names[_STATE_KINDS[state.operator]].append(str(value.name))
    return names


def _patterns(shared: SharedCache, side: str) -> dict[str, str]:
    """Return those names with %d for the number of the layer."""
    found = {}
    for part, names in _names(shared, side).items():
        found[f"{side}_{part}_names"] = pattern = _NUMBER.sub("%d", names[0], count=1)
        numbers = _numbers(_names(shared, "past")[part])
        if names != [pattern.replace("%d", str(each)) for each in numbers]:
            raise UnprovenError(_UNNUMBERED)
    return found


def _numbers(names: list[str]) -> list[int]:
    return [int(found[0]) for name in names if (found := _NUMBER.search(name))]


def _layers(shared: SharedCache) -> dict[str, object]:
    """Each layer has keys and values, a convolution's state, or that and a recurrent state."""
    numbers = defaultdict(list, {k: _numbers(e) for k, e in _names(shared, "past").items()})
    attending, convolving = numbers["key"], numbers["conv"]
    layers = range(len(attending) + len(convolving))
    if numbers["recurrent"] not in ([], convolving) or set(attending) & set(convolving):
        raise UnprovenError("its layers have other sets of states than it knows")
    if sorted(attending + convolving) != list(layers) or numbers["value"] != attending:
        raise UnprovenError(_UNNUMBERED)
    for kind_of_state in _STATE_KINDS:
        pasts = (each.past for each in shared.states if each.operator == kind_of_state)
        if len({(each.dtype, str(list(each.shape or ())[1:])) for each in pasts}) > 1:
            raise UnprovenError("its states differ in shape")
    described: dict[str, object] = {"num_hidden_layers": len(layers)}
    if convolving and not numbers["recurrent"]:
        described["layer_types"] = ["conv" if e in convolving else "full_attention" for e in layers]
    return described


def _token_ids(folder: Path, vocabulary: int) -> dict[str, int | list[int]]:
    found: dict[str, list[int]] = {}
    for file in ("config.json", "generation_config.json"):
        settings = read_settings(folder / file)
        for name in (each for each in _TOKEN_IDS if settings.get(each) not in (None, [])):
            ids = settings[name] if isinstance(settings[name], list) else [settings[name]]
            if not all(type(each) is int for each in ids):
                raise UnprovenError(f"the {name} in {file} is no whole number, or list of them")
            found[name] = ids
    if "eos_token_id" not in found:
        raise UnprovenError("no config.json beside it gives an eos_token_id")
    # The model never makes such a token, and would fail to read one.
    found = {name: [e for e in ids if 0 <= e < vocabulary] for name, ids in found.items()}
    if not (ends := found["eos_token_id"]):
        raise UnprovenError(f"its eos_token_id is not among the model's {vocabulary:,} tokens")
    first_of = {name: (found.get(name) or ends)[0] for name in _TOKEN_IDS}
    return {**first_of, "eos_token_id": ends if len(ends) > 1 else ends[0]}
