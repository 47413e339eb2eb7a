"""Export a decoder and four encoders for `benchmarks.webgpu`.

Each is exported in float32 by torch, and in float16 by transformers with `ort_fusions="webgpu"`.
"""

import argparse
from pathlib import Path

import onnx_ir as ir
import torch
import transformers
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.utils import decompose_for_generation

from models import exporting

from . import measure, seeded
from .today_models import reseed

_TEXT = {"vocab_size": 1024}
_LLAMA = {
    "num_hidden_layers": 10,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2304,
    "tie_word_embeddings": False,
}
_SIX_LAYERS = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
_WHISPER = {
    "encoder_layers": 6,
    "decoder_layers": 0,
    "d_model": 512,
    "encoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
}
# The type and the settings of each model, and those that make it small.
_ONE_LAYER = {"num_hidden_layers": 1, "max_position_embeddings": 36}
_MODELS = {
    "smollm2": ("llama", _TEXT | _LLAMA, _ONE_LAYER | {"hidden_size": 144}),
    "minilm": ("bert", _TEXT | _SIX_LAYERS, _ONE_LAYER | {"hidden_size": 48}),
    "bert": ("bert", _TEXT, _ONE_LAYER | {"hidden_size": 48}),
    "dinov2": (
        "dinov2",
        {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
        {"num_hidden_layers": 1, "hidden_size": 48, "image_size": 84},
    ),
    "whisper": (
        "whisper",
        _WHISPER,
        {"encoder_layers": 1, "d_model": 64, "max_source_positions": 36},
    ),
}


def _built(model_type, settings):
    if model_type == "llama":
        return exporting.build(model_type, head=transformers.AutoModelForCausalLM, **settings)
    model = exporting.build(model_type, **settings)
    if model_type == "bert":
        model.pooler = None
    return model.encoder if model_type == "whisper" else model


def _export_of(model):
    config = model.config
    if config.model_type == "llama":
        return exporting.with_cache(model)
    if config.model_type == "bert":
        return exporting.for_text(model)
    if config.model_type == "dinov2":
        return exporting.for_fixed_size(model, "pixel_values", (3, *[config.image_size] * 2))
    shape = config.num_mel_bins, 2 * config.max_source_positions
    return exporting.for_fixed_size(model, "input_features", shape)


def _by_torch(model):
    """Encoders have their attention written out, and the older ones are traced, as on the Hub."""
    if model.config.model_type != "llama":
        model.set_attn_implementation("eager")
    export = _export_of(model)
    is_traced = model.config.model_type in ("bert", "whisper")
    graph = export.with_torchscript(14) if is_traced else export.with_dynamo().model
    model.set_attn_implementation("sdpa")
    return graph


def _by_transformers(model):
    """Yield the name and the graph of each part. A decoder's prompt and step are two."""
    if model.config.model_type == "llama":
        ids = torch.arange(10, 24).reshape(2, 7)
        sample = {"input_ids": ids, "attention_mask": (ids > 11).long()}
        parts = decompose_for_generation(model.half(), sample)
    else:
        parts = {"whole": (model.half(), _export_of(model).inputs)}
    config = OnnxConfig(dynamic=True, ort_fusions="webgpu")
    for name, (module, inputs) in parts.items():
        graph, _ = OnnxExporter().export_program(module, inputs, config)
        for node in graph.graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
        yield name, graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help="default: all")
    parser.add_argument("--small", action="store_true", help="one narrow layer, and short inputs")
    given = parser.parse_args()
    measure.quiet()
    for name in given.models or _MODELS:
        model_type, settings, small = _MODELS[name]
        model = _built(model_type, settings | small if given.small else settings)
        checkpoint, folder = reseed(model), given.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        seeded.save_emptied(ir.to_proto(_by_torch(model)), checkpoint, folder / "export.onnx.xz")
        for part, graph in _by_transformers(model):
            seeded.save_emptied(ir.to_proto(graph), checkpoint, folder / f"{part}.onnx.xz")
        print(f"Exported {name}.", flush=True)


if __name__ == "__main__":
    main()
