"""Make the tiny models in this folder, with random weights: `python -m models.make`."""

from pathlib import Path

import transformers

from . import exporting

# Weights this large make attention sharp, so that a fault in it shows in the outputs.
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.2,
}


def programs():
    yield "encoder", exporting.export_text(exporting.build("bert", vocab_size=64, **TINY))
    vision = exporting.build("vit", image_size=32, patch_size=8, **TINY)
    yield "vision", exporting.export_fixed_size(vision, "pixel_values", (3, 32, 32))
    grouped = TINY | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    decoder = exporting.build(
        "llama", head=transformers.AutoModelForCausalLM, vocab_size=64, **grouped
    )
    yield "decoder", exporting.export_with_cache(decoder)


if __name__ == "__main__":
    for name, program in programs():
        program.save(Path(__file__).with_name(f"{name}.onnx"), external_data=False)
