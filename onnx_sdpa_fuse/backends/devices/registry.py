"""Every device, by the name that `--device` takes."""

from onnx_sdpa_fuse.backends.device import Device, Provider
from onnx_sdpa_fuse.backends.devices.cpu import CPU
from onnx_sdpa_fuse.backends.devices.cuda import ANY_NVIDIA, TURING
from onnx_sdpa_fuse.backends.devices.webgpu import ANY_WEBGPU
from onnx_sdpa_fuse.errors import FuseError

DEVICES = {each.name: each for each in (ANY_NVIDIA, TURING, CPU, ANY_WEBGPU)}


def device_named(name: object) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise FuseError(f"device must be one of {tuple(DEVICES)}, not {name!r}")
    return DEVICES[name]


def provider_named(name: str) -> Provider:
    return next(each.provider for each in DEVICES.values() if each.provider.name == name)
