"""Transcribe up to 30 seconds with Whisper: python examples/transcribe.py FOLDER SPEECH.wav"""

import argparse
import sys
import time
import wave
from pathlib import Path

import numpy as np
from running import DEVICE, BoundRun, on_device, open_model, suited
from transformers import WhisperProcessor

RATE = 16000


def read_samples(path):
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"Convert it first: ffmpeg -i {path} -ar {RATE} -ac 1 speech.wav")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15


def first_step(folder, features, prompt, device):
    """Return the first token, and the buffers: the decoder's own, and the encoder's keys."""
    encoder = open_model(folder / "encoder_model.onnx", device)
    (states,) = encoder.run(None, suited(encoder, {"input_features": features}))
    decoder = open_model(folder / "decoder_model.onnx", device)
    feed = {"input_ids": [prompt], "encoder_hidden_states": states}
    logits, *presents = decoder.run(None, suited(decoder, feed))
    names = [each.name.replace("present", "past_key_values") for each in decoder.get_outputs()[1:]]
    caches = {name: on_device(each, device) for name, each in zip(names, presents, strict=True)}
    return int(logits[0, -1].argmax()), caches


def feed_for(token, past):
    """An export has one of the last two inputs. Either says how full the cache is."""
    return {"input_ids": [[token]], "past_sequence_length": [past], "cache_position": [past]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--language", default="en")
    parser.add_argument("--device", choices=("cuda", "cpu"), default=DEVICE)
    given = parser.parse_args()
    processor = WhisperProcessor.from_pretrained(given.folder)
    tokenizer, samples = processor.tokenizer, read_samples(given.speech)
    features = processor(samples, sampling_rate=RATE, return_tensors="np")["input_features"]
    marks = ("startoftranscript", given.language, "transcribe", "notimestamps")
    tokens = tokenizer.convert_tokens_to_ids([f"<|{each}|>" for each in marks])
    token, caches = first_step(given.folder, features, tokens, given.device)

    path = given.folder / "decoder_with_past_model.onnx"
    session = open_model(path, given.device, in_a_cuda_graph=True)
    capacity = session.get_outputs()[1].shape[2]
    if not isinstance(capacity, int):
        sys.exit(f"{path} has no shared cache. Convert the folder with --shared-cache.")
    step = BoundRun(session, feed_for(token, 0), caches, given.device, is_repeated=True)
    start = time.perf_counter()
    while token != tokenizer.eos_token_id and len(tokens) < capacity:
        tokens.append(token)
        (token,) = step.next_tokens(feed_for(token, len(tokens) - 1))
    speed = (len(tokens) - len(marks)) / (time.perf_counter() - start)
    print(tokenizer.decode(tokens, skip_special_tokens=True).strip())
    print(f"({speed:.0f} tokens a second)")


if __name__ == "__main__":
    main()
