"""Token ids that drive a trained model as hard as real text does.

Its largest values sit on markers and punctuation, which ids drawn evenly all but never hit:
flan-t5-small reaches 200,000 on text, and 1,000 on those.
"""

import math

import numpy as np

from onnx_sdpa_fuse.graph.tensors import Array

# Vocabularies start with their markers and commonest tokens, or have the markers at their end.
_LIKELIEST = (1, 2, 0, 3, 4, 5, 101, 102, -1, -2)
_SPECIAL = (*_LIKELIEST, *range(128), *range(-1, -129, -1))
LARGE_VOCABULARY = len(_SPECIAL)


def token_ids(shape: tuple[int, ...], limit: int, random: np.random.Generator) -> Array:
    """Up to three quarters are special ones. The rest are the rarer the higher they are."""
    count, limit = math.prod(shape), max(1, limit)
    ids = np.exp(random.random(count) * math.log(limit + 1)).astype(np.int64) - 1
    special = list(dict.fromkeys(each % limit for each in _SPECIAL))[: count * 3 // 4]
    ids[: len(special)] = special
    return random.permutation(ids).reshape(shape)
