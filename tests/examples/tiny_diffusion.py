"""Save a Stable Diffusion pipeline with tiny random weights. This runs in optimum's venv."""

import json
import string
import sys
from pathlib import Path

import diffusers
import torch
import transformers


def tokenizer_in(folder):
    letters = [*string.ascii_lowercase, *(f"{each}</w>" for each in string.ascii_lowercase)]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocabulary, merges = folder / "vocab.json", folder / "merges.txt"
    vocabulary.write_text(json.dumps({word: at for at, word in enumerate(words)}))
    merges.write_text("#version: 0.2\n")
    return transformers.CLIPTokenizer(vocabulary, merges, model_max_length=77)


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    text = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text |= {"num_hidden_layers": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(64, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(64, 64),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer=tokenizer_in(folder),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="trailing", **betas),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
