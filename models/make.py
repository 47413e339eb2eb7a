"""Make the tiny models in this folder, with random weights: `python -m models.make`."""

from pathlib import Path

import onnx_ir as ir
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


def exports():
    yield "encoder", exporting.for_text(exporting.build("bert", vocab_size=64, **TINY))
    vision = exporting.build("vit", image_size=32, patch_size=8, **TINY)
    yield "vision", exporting.for_fixed_size(vision, "pixel_values", (3, 32, 32))
    grouped = TINY | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    decoder = exporting.build(
        "llama", head=transformers.AutoModelForCausalLM, vocab_size=64, **grouped
    )
    yield "decoder", exporting.with_cache(decoder)


def with_named_axes(export):
    program = export.with_dynamo()
    for value, names in zip(program.model.graph.inputs, export.axes, strict=True):
        value.shape = ir.Shape([names.get(at, dim) for at, dim in enumerate(value.shape)])
    return program


if __name__ == "__main__":
    for name, export in exports():
        with_named_axes(export).save(Path(__file__).with_name(f"{name}.onnx"), external_data=False)
