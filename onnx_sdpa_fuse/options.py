"""What the user can choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from numpy.typing import NDArray

from onnx_sdpa_fuse.errors import FuseError

Device: TypeAlias = Literal["cuda", "cpu"]
TargetName: TypeAlias = Literal["auto", "attention", "mha", "gqa"]
Lengths: TypeAlias = Literal["auto", "steady", "varying"]

CHOICES = {
    "device": get_args(Device),
    "target": get_args(TargetName),
    "lengths": get_args(Lengths),
    **dict.fromkeys(("guards", "strict_scale", "float16", "layers"), (True, False)),
}


class Keywords(TypedDict, total=False):
    """The fields of `Options`, as the public functions take them."""

    device: Device
    target: TargetName
    lengths: Lengths
    guards: bool
    strict_scale: bool
    float16: bool
    layers: bool
    inputs: Mapping[str, NDArray[Any]] | None
    dims: Mapping[str, int] | None


@dataclass(frozen=True)
class Options:
    device: Device = "cuda"
    target: TargetName = "auto"
    lengths: Lengths = "auto"
    guards: bool = True
    strict_scale: bool = False
    float16: bool = False
    layers: bool = False
    # What `float16` measures its ranges on. The rest of the inputs is made up.
    inputs: Mapping[str, NDArray[Any]] | None = field(default=None, compare=False)
    dims: Mapping[str, int] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                raise FuseError(f"{name} must be one of {choices}, not {given!r}")
        if (self.inputs or self.dims) and not self.float16:
            raise FuseError("inputs and dims serve only to measure ranges, so they need float16")
