"""What the user can choose."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from numpy.typing import NDArray

from onnx_sdpa_fuse.backends.backend import Backend, backend_for
from onnx_sdpa_fuse.backends.devices.registry import DEVICES
from onnx_sdpa_fuse.errors import FuseError

TargetName: TypeAlias = Literal["auto", "attention", "mha", "gqa"]
Lengths: TypeAlias = Literal["auto", "steady", "varying"]

CHOICES: dict[str, Collection[object]] = {
    "device": DEVICES,
    "target": get_args(TargetName),
    "lengths": get_args(Lengths),
    **dict.fromkeys(
        ("guards", "strict_scale", "float16", "layers", "skip_padding", "fast"), (True, False)
    ),
}


class Keywords(TypedDict, total=False):
    """The fields of `Options`, as the public functions take them."""

    device: str
    target: TargetName
    lengths: Lengths
    guards: bool
    strict_scale: bool
    float16: bool
    layers: bool
    skip_padding: bool
    shared_cache: int | None
    runtime: str
    fast: bool
    inputs: Mapping[str, NDArray[Any]] | None
    dims: Mapping[str, int] | None


@dataclass(frozen=True)
class Options:
    device: str = "cuda"  # One of `backends/devices/registry.py`.
    target: TargetName = "auto"
    lengths: Lengths = "auto"
    guards: bool = True
    strict_scale: bool = False
    float16: bool = False
    layers: bool = False
    skip_padding: bool = False
    shared_cache: int | None = None
    runtime: str = "onnxruntime"
    fast: bool = False
    # What `float16` measures its ranges on. The rest of the inputs is made up.
    inputs: Mapping[str, NDArray[Any]] | None = field(default=None, compare=False)
    dims: Mapping[str, int] | None = field(default=None, compare=False)
    # Where the command found the model. Its settings there tell the real sizes of the inputs.
    folder: Path | None = field(default=None, compare=False)
    backend: Backend = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (given := getattr(self, name)) not in tuple(choices):
                raise FuseError(f"{name} must be one of {tuple(choices)}, not {given!r}")
        capacity = self.shared_cache
        if capacity is not None and (type(capacity) is not int or not 1 < capacity < 2**30):
            raise FuseError(f"shared_cache must be a number of tokens above 1, not {capacity!r}")
        if capacity and self.skip_padding:
            raise FuseError(
                "shared_cache is for decoders and skip_padding for encoders: choose one"
            )
        if (self.inputs or self.dims) and not (self.float16 or self.fast):
            raise FuseError(
                "inputs and dims serve only to measure ranges: they need float16 or fast"
            )
        device = DEVICES[self.device]
        backend = backend_for(device, self.runtime, self.target, shares_cache=bool(capacity))
        object.__setattr__(self, "backend", backend)

    @property
    def fuses_layers(self) -> bool:
        return self.layers or self.fast

    def chosen(self) -> dict[str, object]:
        """The options that shape the result, as plain data."""
        return {
            each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.compare
        }
