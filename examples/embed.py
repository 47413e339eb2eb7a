"""Rank texts by their likeness to the first: python examples/embed.py FOLDER TEXT TEXT ..."""

import argparse
from pathlib import Path

import numpy as np
from running import DEVICE, open_model, suited
from transformers import AutoTokenizer


def embed(session, tokenizer, texts):
    """Return one vector of length 1 for each text: the mean over its real tokens."""
    settings = {"padding": True, "truncation": True, "return_token_type_ids": True}
    batch = tokenizer(texts, return_tensors="np", **settings)
    states = session.run(None, suited(session, batch))[0]
    sums = (states * batch["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--device", choices=("cuda", "cpu"), default=DEVICE)
    given = parser.parse_args()
    session = open_model(given.folder / "model.onnx", given.device)
    query, *others = embed(session, AutoTokenizer.from_pretrained(given.folder), given.texts)
    scores = [float(query @ each) for each in others]
    for score, text in sorted(zip(scores, given.texts[1:], strict=True), reverse=True):
        print(f"{score:.2f}  {text}")


if __name__ == "__main__":
    main()
