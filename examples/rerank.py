"""Rank passages as answers to a query: python examples/rerank.py FOLDER QUERY PASSAGE ..."""

import argparse

from running import DEVICE, PROVIDERS
from sentence_transformers import CrossEncoder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("query")
    parser.add_argument("passages", nargs="+")
    parser.add_argument("--device", choices=PROVIDERS, default=DEVICE)
    given = parser.parse_args()
    # Left to choose, sentence-transformers would take TensorRT.
    settings = {"provider": PROVIDERS[given.device]}
    model = CrossEncoder(given.folder, backend="onnx", model_kwargs=settings)
    for each in model.rank(given.query, given.passages, return_documents=True):
        print(f"{each['score']:.2f}  {each['text']}")


if __name__ == "__main__":
    main()
