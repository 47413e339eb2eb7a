"""Caches that the model has written itself.

A trained decoder leans on the keys of its first token. With noise in their place it turns
chaotic, and rounding looks like a fault.
"""

from collections.abc import Iterable

import numpy as np

from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.interface.caches import Past

SHORTEST_PROMPT, LONGEST_PROMPT = 2, 32


def from_prompt(noise: Feed, pasts: Iterable[Past], outputs: Feed, length: int) -> Feed:
    """Return, for each of `pasts`, what a prompt of `length` gave as its present."""
    found = {}
    for value, axis, present in pasts:
        wanted, array = noise[str(value.name)], outputs.get(str(present and present.name))
        shape = (*wanted.shape[:axis], length, *wanted.shape[axis + 1 :])
        if array is not None and (array.shape, array.dtype) == (shape, wanted.dtype):
            places = _places(wanted.shape[axis], length)
            found[str(value.name)] = np.where(np.isfinite(array), array, 0).take(places, axis)
    return found


def _places(wanted: int, length: int) -> list[int]:
    """A longer past repeats all the tokens but the first."""
    return [at if at < length else 1 + at % (length - 1) for at in range(wanted)]
