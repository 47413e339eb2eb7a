"""Export a decoder with transformers' own exporter: python examples/export.py CHECKPOINT FOLDER"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.utils import decompose_for_generation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a name on the Hub, or a folder")
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    # By default, each expert gets nodes of its own, and the export takes far longer.
    model = AutoModelForCausalLM.from_pretrained(
        given.checkpoint, dtype=torch.float32, experts_implementation="batched_mm"
    )
    # Two rows, one of them padded, so that the export keeps its batch and reads its mask.
    ids = torch.arange(10, 24).reshape(2, 7)
    sample = {"input_ids": ids, "attention_mask": (ids > 11).long()}
    # A step that takes several tokens also reads prompts, so one copy of the weights is enough.
    step, inputs = decompose_for_generation(model, sample, multi_token_decode=True)["decode"]
    OnnxExporter().export(step, inputs, OnnxConfig(dynamic=True)).save_pretrained(given.folder)
    AutoTokenizer.from_pretrained(given.checkpoint).save_pretrained(given.folder)


if __name__ == "__main__":
    main()
