"""What a result's metadata says of how it was made."""

import json

import onnx_ir as ir

from onnx_sdpa_fuse.backends.devices.registry import DEVICES
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.version import __version__

_VERSION, _OPTIONS = "onnx_sdpa_fuse.version", "onnx_sdpa_fuse.options"


def stamp(model: ir.Model, options: Options) -> None:
    model.metadata_props[_VERSION] = __version__
    model.metadata_props[_OPTIONS] = json.dumps(options.chosen())


def stamped_device(model: ir.Model) -> str:
    """Return the name of the device that `model` was made for; the default if it does not say."""
    options = model.metadata_props.get(_OPTIONS, "")
    return next((name for name in DEVICES if f'"device": "{name}"' in options), Options.device)


def is_stamped(model: ir.Model) -> bool:
    return _VERSION in model.metadata_props
