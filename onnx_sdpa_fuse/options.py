"""What the user can choose."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict, get_args

from onnx_sdpa_fuse.errors import FuseError

Device: TypeAlias = Literal["cuda", "cpu"]
TargetName: TypeAlias = Literal["auto", "attention", "mha", "gqa"]
Lengths: TypeAlias = Literal["auto", "steady", "varying"]

CHOICES = {
    "device": get_args(Device),
    "target": get_args(TargetName),
    "lengths": get_args(Lengths),
    "guards": (True, False),
    "strict_scale": (True, False),
}


class Keywords(TypedDict, total=False):
    """The fields of `Options`, as the public functions take them."""

    device: Device
    target: TargetName
    lengths: Lengths
    guards: bool
    strict_scale: bool


@dataclass(frozen=True)
class Options:
    device: Device = "cuda"
    target: TargetName = "auto"
    lengths: Lengths = "auto"
    guards: bool = True
    strict_scale: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                raise FuseError(f"{name} must be one of {choices}, not {given!r}")
