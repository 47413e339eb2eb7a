"""Exports whose weights are drawn from their names, so that they travel without them.

A machine that lacks transformers can then fill an export, and build the same model by hand.
"""

import json
import lzma
import zlib

import numpy as np
import onnx
from onnx import numpy_helper


class Checkpoint:
    def __init__(self, config, parameters):
        """`parameters` holds the shape, mean and deviation of each, by its name in torch."""
        self.config, self.parameters = config, parameters

    @classmethod
    def of(cls, model):
        """Return the checkpoint of an ONNX model that `save_emptied` wrote."""
        (entry,) = (each for each in model.metadata_props if each.key == "checkpoint")
        return cls(*json.loads(entry.value))

    def __getitem__(self, name):
        shape, mean, deviation = self.parameters[name]
        random = np.random.default_rng(zlib.crc32(name.encode()))
        return random.standard_normal(shape, np.float32) * deviation + mean


def _origin(stored, arrays):
    """Return the parameter that an exporter has stored, and whether it transposed that."""
    for name, array in arrays.items():
        for is_transposed, form in ((False, array), (True, array.T)):
            if array.ndim > 1 and np.array_equal(form, stored):
                return name, is_transposed
    return None


def save_emptied(model, checkpoint, path):
    arrays = {name: checkpoint[name] for name in checkpoint.parameters}
    for tensor in model.graph.initializer:
        if origin := _origin(numpy_helper.to_array(tensor), arrays):
            tensor.ClearField("raw_data")
            tensor.doc_string = json.dumps(origin)
    described = json.dumps([checkpoint.config, checkpoint.parameters])
    model.metadata_props.add(key="checkpoint", value=described)
    path.write_bytes(lzma.compress(model.SerializeToString()))


def load_emptied(path):
    return onnx.load_from_string(lzma.decompress(path.read_bytes()))


def load_filled(path):
    model = load_emptied(path)
    checkpoint = Checkpoint.of(model)
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            name, is_transposed = json.loads(tensor.doc_string)
            array = checkpoint[name]
            tensor.raw_data = (array.T if is_transposed else array).tobytes()
    return model
