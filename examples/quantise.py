"""Quantise a folder's model.onnx with onnxruntime: python examples/quantise.py FOLDER RESULT"""

import argparse
import logging
import shutil
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def in_int8(source, target):
    # Left to choose, it takes the standard Attention for its namesake, and spoils the model.
    quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], per_channel=True)


def in_4_bits(source, target):
    """Level 4 multiplies in int8, which is fastest on a CPU."""
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, accuracy_level=4)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--bits", type=int, choices=(8, 4), default=8)
    given = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantisers log each node.
    shutil.copytree(given.folder, given.result, ignore=shutil.ignore_patterns("model.onnx*"))
    quantise = in_int8 if given.bits == 8 else in_4_bits
    for source in given.folder.rglob("model.onnx"):  # sentence-transformers keeps it in onnx/.
        quantise(source, given.result / source.relative_to(given.folder))


if __name__ == "__main__":
    main()
