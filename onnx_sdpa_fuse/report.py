"""What happened to each Softmax of a model, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from . import text

REPORT_VERSION = 1


@dataclass(frozen=True)
class RouteReport:
    when: str
    operator: str
    mask: str  # How the mask reaches the operator.
    kernel: str  # The CUDA kernel to expect on Hopper and later.
    kernel_without_cudnn: str
    limit: str  # What keeps it from a faster kernel; empty if nothing does.


@dataclass(frozen=True)
class FusedBlock:
    name: str
    output: str  # The value that holds its result, in the original and the fused model.
    dtype: str
    heads: int
    kv_heads: int
    head_size: int | None
    value_head_size: int | None
    scale: float
    default_scale: bool
    scale_on_query: bool
    mask: str
    features: tuple[str, ...]
    operator: str
    routes: tuple[RouteReport, ...]
    objections: dict[str, list[str]]


@dataclass(frozen=True)
class Unfused:
    name: str
    stopped_at: str
    reason: str
    is_attention: bool


@dataclass(frozen=True)
class Report:
    fused: tuple[FusedBlock, ...]
    unfused: tuple[Unfused, ...]
    # Attention that was one node already, and stays as it is.
    kept: tuple[Unfused, ...]
    opset_before: int
    opset_after: int
    oldest_onnxruntime: str | None
    notes: tuple[str, ...]

    @property
    def all_fused(self) -> bool:
        """Whether no attention is left written out."""
        return not any(each.is_attention for each in self.unfused)

    def to_dict(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return text.render(self)
