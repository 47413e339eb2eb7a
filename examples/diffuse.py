"""Draw a picture with SD-Turbo: python examples/diffuse.py FOLDER PROMPT PICTURE.png"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from PIL import Image
from running import DEVICE, open_model, suited
from transformers import AutoTokenizer


def settings_of(folder, name):
    return json.loads((folder / name).read_text())


def schedule(folder, steps):
    """Return the timesteps, from the noisiest on, and the noise at each, with a last one of 0."""
    given = settings_of(folder, "scheduler/scheduler_config.json")
    count = given["num_train_timesteps"]
    betas = np.linspace(given["beta_start"] ** 0.5, given["beta_end"] ** 0.5, count) ** 2
    kept = np.cumprod(1 - betas)
    timesteps = np.round(count * np.arange(steps, 0, -1) / steps).astype(int) - 1
    return timesteps, [*np.sqrt((1 - kept) / kept)[timesteps], 0]


def run(session, **feed):
    return session.run(None, suited(session, feed))[0]


def draw(folder, models, ids, steps):
    """Euler's method without guidance, which is how turbo models are meant to run."""
    words = run(models["text_encoder"], input_ids=ids)
    side = settings_of(folder, "unet/config.json")["sample_size"]
    timesteps, sigmas = schedule(folder, steps)
    latents = np.random.default_rng(0).standard_normal((1, 4, side, side)) * sigmas[0]
    rank = next(len(e.shape) for e in models["unet"].get_inputs() if e.name == "timestep")
    for timestep, sigma, following in zip(timesteps, sigmas, sigmas[1:], strict=False):
        sample, timestep = latents / np.sqrt(sigma**2 + 1), np.reshape(timestep, (1,) * rank)
        noise = run(models["unet"], sample=sample, timestep=timestep, encoder_hidden_states=words)
        latents = latents + noise * (following - sigma)
    scale = settings_of(folder, "vae_decoder/config.json")["scaling_factor"]
    (pixels,) = run(models["vae_decoder"], latent_sample=latents / scale)
    return np.clip(pixels.transpose(1, 2, 0) * 127.5 + 127.5, 0, 255).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--device", choices=("cuda", "cpu"), default=DEVICE)
    given = parser.parse_args()
    names = ("text_encoder", "unet", "vae_decoder")
    models = {name: open_model(given.folder / name / "model.onnx", given.device) for name in names}
    tokenizer = AutoTokenizer.from_pretrained(given.folder / "tokenizer")
    ids = tokenizer([given.prompt], padding="max_length", truncation=True)["input_ids"]
    start = time.perf_counter()
    Image.fromarray(draw(given.folder, models, ids, given.steps)).save(given.picture)
    print(f"Wrote {given.picture} in {time.perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    main()
