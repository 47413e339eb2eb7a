"""Caches that the model has written itself.

A trained decoder leans on the keys of its first token. With noise in their place it turns
chaotic, and rounding looks like a fault.
"""

from collections.abc import Mapping

import numpy as np

from onnx_sdpa_fuse.check.sessions import Feed
from onnx_sdpa_fuse.report import layout

LONGEST_PROMPT = 32


def from_prompt(noise: Feed, axes: Mapping[str, int], outputs: Feed, length: int) -> Feed:
    """What a prompt of `length` gave for each cache in `axes`. Alike ones pair up in order."""

    def shape_after_prompt(name: str) -> tuple[int, ...]:
        shape, axis = noise[name].shape, axes[name]
        return (*shape[:axis], length, *shape[axis + 1 :])

    pasts = {}
    for names in layout.grouped(axes, shape_after_prompt):
        shape, dtype = shape_after_prompt(names[0]), noise[names[0]].dtype
        arrays = (each for each in outputs.values() if isinstance(each, np.ndarray))
        presents = [each for each in arrays if (each.shape, each.dtype) == (shape, dtype)]
        for name, present in zip(names, presents, strict=False):
            places = _places(noise[name].shape[axes[name]], length)
            pasts[name] = np.where(np.isfinite(present), present, 0).take(places, axes[name])
    return pasts


def _places(wanted: int, length: int) -> list[int]:
    """A longer past repeats all the tokens but the first."""
    return [at if at < length else 1 + at % (length - 1) for at in range(wanted)]
