"""The nodes whose tensor work a provider has left to the CPU."""

import math
from collections.abc import Iterable
from typing import Any

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.facts.store import EVALUATION_LIMIT

_NUMBERS_FOR_A_TOKEN = 4  # Such as its index along each axis of a mask.


def heavy_on_the_host(
    profile: Iterable[tuple[str, float, dict[str, Any]]], provider: Provider, feeds: Iterable[Feed]
) -> list[str]:
    """Name the nodes of a profile of `feeds` that ran there.

    Arithmetic on shapes stays on the CPU by design, and is no fallback. Nor is the work on token
    ids and their mask, for a provider that has no kernels for their type.
    """
    if provider == HOST:
        return []
    light = EVALUATION_LIMIT
    if not provider.has_int64:
        counts = (e.size for feed in feeds for e in feed.values() if e.dtype.kind in "iub")
        light = max(light, _NUMBERS_FOR_A_TOKEN * max(counts, default=0))
    names = (
        f"{details['op_name']} '{name}'"
        for name, _, details in profile
        if details["provider"] == HOST.name and _largest_tensor(details) > light
    )
    return list(dict.fromkeys(names))


def _largest_tensor(details: dict[str, Any]) -> int:
    tensors = details.get("output_type_shape", []) + details.get("input_type_shape", [])
    return max((math.prod(shape) for each in tensors for shape in each.values()), default=0)
