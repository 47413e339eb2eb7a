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


def _stacked(stored, arrays):
    """Return the parameters that lie one below the other in `stored`, or None."""
    for name, array in arrays.items():
        top, rest = stored[: len(array)], stored[len(array) :]
        if top.shape == array.shape and np.array_equal(array.astype(stored.dtype), top):
            others = _stacked(rest, arrays) if len(rest) else []
            return None if others is None else [name, *others]
    return None


def _origin(stored, arrays):
    """Return the parameters that an exporter has stored as one, and whether it transposed that."""
    for is_transposed, form in ((False, stored), (True, stored.T)):
        if stored.ndim > 1 and (names := _stacked(form, arrays)):
            return *names, is_transposed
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
            *names, is_transposed = json.loads(tensor.doc_string)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            array = np.concatenate([checkpoint[name] for name in names], dtype=dtype)
            tensor.raw_data = (array.T if is_transposed else array).tobytes()
    return model
