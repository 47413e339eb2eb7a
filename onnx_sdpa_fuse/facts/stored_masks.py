"""The structure of a stored mask, such as a causal triangle kept as a buffer."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import READING_LIMIT
from onnx_sdpa_fuse.graph.tensors import Array, stored_array
from onnx_sdpa_fuse.symbolic import cases
from onnx_sdpa_fuse.symbolic.cases import Case, Cases, Read
from onnx_sdpa_fuse.symbolic.sizes import Shape

_MOST_LEVELS = 4


@dataclass(frozen=True)
class StoredMask:
    value: ir.Value
    levels: tuple[float, ...]
    # If it depends only on column - row: the first difference at which each level holds.
    starts: tuple[int, ...] | None = None

    def at(self, index: Shape) -> Cases:
        if self.starts is None:
            read = Read(self.value, index)
            return [Case({read: choice}, level) for choice, level in enumerate(self.levels)]
        result = cases.always(self.levels[0])
        for start, level in zip(self.starts[1:], self.levels[1:], strict=True):
            reached = cases.not_negative(index[-1] - index[-2] - start)
            result = cases.choose(reached, cases.always(level), result)
        return result


def read_mask(value: ir.Value) -> StoredMask | None:
    """None if the tensor is too large to read, or has more levels than a mask would."""
    array = stored_array(value, READING_LIMIT)
    levels = None if array is None else _levels(array)
    if array is None or not levels:
        return None
    if len(levels) == 1:
        return StoredMask(value, levels, (0,))
    return (_diagonals(value, array) if array.ndim > 1 else None) or StoredMask(value, levels)


def _levels(array: Array) -> tuple[float, ...] | None:
    levels: list[float] = []
    left = array.ravel()
    while left.size and len(levels) < _MOST_LEVELS:
        levels.append(float(left[0]))
        left = left[left != left[0]]
    return None if left.size else tuple(levels)


def _diagonals(value: ir.Value, array: Array) -> StoredMask | None:
    matrix = array.reshape(-1, *array.shape[-2:])[0]
    if not ((array == matrix).all() and (matrix[1:, 1:] == matrix[:-1, :-1]).all()):
        return None
    line = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    changes = [0, *(np.flatnonzero(line[1:] != line[:-1]) + 1).tolist()]
    if len(changes) > _MOST_LEVELS:
        return None
    levels = tuple(float(line[at]) for at in changes)
    return StoredMask(value, levels, tuple(at - len(matrix) + 1 for at in changes))
