"""What a result's metadata says of how it was made."""

import json

import onnx_ir as ir

from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.version import __version__

_VERSION, _OPTIONS = "onnx_sdpa_fuse.version", "onnx_sdpa_fuse.options"


def stamp(model: ir.Model, options: Options) -> None:
    model.metadata_props[_VERSION] = __version__
    model.metadata_props[_OPTIONS] = json.dumps(options.chosen())
