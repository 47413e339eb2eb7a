"""A permutation of many axes, as Transposes that every provider runs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MOST_AXES = 8  # CUDA's Transpose loads with more, and then fails in each run.


class Step(NamedTuple):
    runs: list[list[int]]  # The axes that stay together, and so count as one, in their old order.
    permutation: tuple[int, ...]  # Of those runs.


def transposes_that_sort(order: Sequence[int]) -> Iterator[Step]:
    """Yield steps from `order` to 0, 1, 2, ... Each puts as many axes in place as it can."""
    while list(order) != sorted(order):
        placed = ([*range(n), *(e for e in order if e >= n)] for n in range(len(order), 0, -1))
        after = next(each for each in placed if len(_step(order, each).runs) <= _MOST_AXES)
        yield _step(order, after)
        order = after


def _step(before: Sequence[int], after: Sequence[int]) -> Step:
    runs: list[list[int]] = []
    for axis in before:
        if runs and after.index(axis) == after.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return Step(runs, tuple(sorted(range(len(runs)), key=lambda at: after.index(runs[at][0]))))
