"""Export a model of sentence-transformers: python examples/export_sentences.py MODEL FOLDER

Its own exporter keeps the model's pooling, normalisation, prompts and length limit in the folder.
"""

import argparse

from sentence_transformers import CrossEncoder, SentenceTransformer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("folder")
    parser.add_argument("--reranker", action="store_true", help="the model is a CrossEncoder")
    given = parser.parse_args()
    kind = CrossEncoder if given.reranker else SentenceTransformer
    settings = {"provider": "CPUExecutionProvider"}
    kind(given.model, backend="onnx", model_kwargs=settings).save_pretrained(given.folder)


if __name__ == "__main__":
    main()
