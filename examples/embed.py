"""Rank texts by their likeness to the first: python examples/embed.py FOLDER TEXT TEXT ..."""

import argparse

from running import DEVICE, PROVIDERS
from sentence_transformers import SentenceTransformer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("first")
    parser.add_argument("others", nargs="+")
    parser.add_argument("--device", choices=PROVIDERS, default=DEVICE)
    given = parser.parse_args()
    # Left to choose, sentence-transformers would take TensorRT.
    settings = {"provider": PROVIDERS[given.device]}
    model = SentenceTransformer(given.folder, backend="onnx", model_kwargs=settings)
    vectors = model.encode([given.first, *given.others])
    (scores,) = model.similarity(vectors[:1], vectors[1:]).tolist()
    for score, text in sorted(zip(scores, given.others, strict=True), reverse=True):
        print(f"{score:.2f}  {text}")


if __name__ == "__main__":
    main()
