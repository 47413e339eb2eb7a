"""Export a few layers of experts, of two hybrids and of T5, for `benchmarks.today`."""

import argparse
from pathlib import Path

import torch
import transformers

from models import exporting

from . import measure, seeded


def _settings(width):
    """Return the type and the settings of each stack."""
    shared = {"vocab_size": width, "tie_word_embeddings": False}
    decoder = shared | {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": width // 64,
        "num_key_value_heads": max(width // 256, 1),
        "head_dim": 64,
    }
    experts = {
        "num_hidden_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": width // 2,
        "norm_topk_prob": True,
        "experts_implementation": "batched_mm",  # torch.onnx cannot translate the default.
    }
    convolutions = {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
    }
    rotary = {"rope_theta": 1e6, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    delta = {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": width // 128,
        "linear_num_value_heads": width // 128,
        "rope_parameters": rotary | {"rope_type": "default", "mrope_interleaved": True},
    }
    t5 = {
        "num_layers": 0,
        "num_decoder_layers": 4,
        "d_model": width,
        "d_ff": 3 * width,
        "num_heads": width // 64,
        "feed_forward_proj": "gated-gelu",
        "attn_implementation": "eager",  # torch.onnx fails on the strides of its SDPA form.
    }
    return {
        "qwen3_moe": ("qwen3_moe", decoder | experts),
        "lfm2": ("lfm2", decoder | convolutions),
        "qwen3_5": ("qwen3_5_text", decoder | delta),
        "t5": ("t5", shared | t5),
    }


@torch.no_grad()
def reseed(model):
    """Draw each parameter anew from its name, and return that checkpoint."""
    parameters = dict(model.named_parameters())
    described = {}
    for name, each in parameters.items():
        # A delta rule that forgets its state at once would hide a wrong state.
        mean = -3.0 if name.endswith("A_log") else each.mean().item()
        described[name] = each.shape, mean, each.std(correction=0).item()
    checkpoint = seeded.Checkpoint(model.config.to_dict(), described)
    for name, each in parameters.items():
        each.copy_(torch.from_numpy(checkpoint[name]))
    return checkpoint


def _export(model_type, settings, path):
    is_t5 = model_type == "t5"
    head = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = exporting.build(model_type, head=head, **settings)
    checkpoint = reseed(model)
    export = exporting.t5_step(model) if is_t5 else exporting.with_states(model)
    seeded.save_emptied(export.with_dynamo().model_proto, checkpoint, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stacks", nargs="*", help="default: all")
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 128")
    given = parser.parse_args()
    measure.quiet()
    given.folder.mkdir(parents=True, exist_ok=True)
    stacks = _settings(given.width)
    for name in given.stacks or stacks:
        _export(*stacks[name], given.folder / f"{name}.onnx.xz")
        print(f"Exported {name}.", flush=True)


if __name__ == "__main__":
    main()
