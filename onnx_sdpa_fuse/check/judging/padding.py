"""Which elements of an output belong to real tokens, where padded ones are not compared.

The proven shape of the output tells which axes can hold the batch and the tokens. With fixed
sizes, several may. Each such reading is returned, and a right result agrees under one of them.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_sdpa_fuse.check.samples.inputs import Sample
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.interface.hints import LikelyInterface
from onnx_sdpa_fuse.rewriting.analyses import Analyses


class _Axis(NamedTuple):
    extent: int
    varies: bool | None  # With the inputs' sizes. None if that is not known.


class TokenAxes:
    def __init__(self, analyses: Analyses, interface: LikelyInterface) -> None:
        facts = analyses.main_facts
        self._varying = {
            value.name: [not isinstance(size, int) for size in facts.shape(value)]
            for node in analyses.model.graph
            for value in node.outputs
            if facts.has_shape(value)
        }
        self._is_decoder = bool(interface.pasts)
        mask = interface.token_mask
        sizes = facts.shape(mask) if mask and facts.has_shape(mask) else ()
        self._has_fixed_batch = not sizes or isinstance(sizes[0], int)
        # A decoder's step may take a fixed number of tokens, beside a mask that grows.
        new = (
            facts.shape(interface.tokens)[1:2]
            if sizes and facts.has_shape(interface.tokens)
            else ()
        )
        self._has_fixed_length = not sizes or any(isinstance(e, int) for e in (sizes[-1], *new))

    def readings(
        self, sample: Sample, frames: list[Array], name: str, shape: tuple[int, ...]
    ) -> list[Array]:
        """Return booleans of `shape`, true at real tokens, for each way to read the value.

        `frames` are the masks that the model has computed for itself.
        """
        axes, real = self._axes(name, shape), sample.real_tokens
        others = (mask for mask in frames if real is None or not np.array_equal(mask, real))
        if found := [each for mask in others for each in self._by_frame(mask, axes)]:
            return found
        if real is None or real.all():
            return []
        lengths = {real.shape[1], sample.sizing.length}
        if found := list(self._by_token(real, axes, lengths)):
            return found
        for split in _splits(axes, {len(real), *lengths}):
            found += [each.reshape(shape) for each in self._by_token(real, split, lengths)]
        # What a decoder gives for a whole row comes from its last position.
        rows = real[:, -1:] if self._is_decoder else np.asarray(real.any(axis=1, keepdims=True))
        return found + [_spread(rows, axes, at, None) for at in self._batch_axes(len(real), axes)]

    def _axes(self, name: str, shape: tuple[int, ...]) -> list[_Axis]:
        proven = self._varying.get(name, [])
        is_known = len(proven) == len(shape)
        return [_Axis(size, proven[at] if is_known else None) for at, size in enumerate(shape)]

    def _batch_axes(self, batch: int, axes: list[_Axis]) -> list[int]:
        fitting = (at for at, axis in enumerate(axes) if axis.extent == batch)
        return [at for at in fitting if axes[at].varies is not False or self._has_fixed_batch]

    def _by_frame(self, real: Array, axes: list[_Axis]) -> Iterator[Array]:
        """A model may spread each frame over several positions, and fill up with a few more."""
        for batch_axis in self._batch_axes(len(real), axes):
            for at, axis in enumerate(axes):
                times, rest = divmod(axis.extent, real.shape[1])
                is_possible = axis.varies is not False or self._has_fixed_length
                if at != batch_axis and is_possible and rest < times:
                    spread = np.pad(real.repeat(times, axis=1), ((0, 0), (0, rest)), mode="edge")
                    yield _spread(spread, axes, batch_axis, at)

    def _by_token(self, real: Array, axes: list[_Axis], lengths: set[int]) -> Iterator[Array]:
        def may_hold_tokens(axis: _Axis) -> bool:
            if axis.varies:  # A cache may keep only the last ones.
                return 0 < axis.extent <= real.shape[1]
            is_possible = axis.varies is None or self._has_fixed_length
            return is_possible and axis.extent in lengths and axis.extent <= real.shape[1]

        for batch_axis in self._batch_axes(len(real), axes):
            found = {
                at: _spread(real[:, -axis.extent :], axes, batch_axis, at)
                for at, axis in enumerate(axes)
                if at != batch_axis and may_hold_tokens(axis)
            }
            yield from found.values()
            # Scores for pairs of tokens have two such axes.
            for first, second in itertools.combinations(found, 2):
                if axes[first].varies and axes[second].varies:
                    yield found[first] & found[second]


def _splits(axes: list[_Axis], factors: set[int]) -> Iterator[list[_Axis]]:
    """Yield `axes` with one taken apart, as where the batch and the tokens share an axis."""
    for at, (extent, varies) in enumerate(axes):
        for factor in sorted(factors):
            if varies is not False and extent and extent % factor == 0:
                parts = [_Axis(factor, None), _Axis(extent // factor, None)]
                yield [*axes[:at], *parts, *axes[at + 1 :]]
                yield [*axes[:at], *parts[::-1], *axes[at + 1 :]]


def _spread(real: Array, axes: list[_Axis], batch_axis: int, token_axis: int | None) -> Array:
    """Return `real`, which is [batch, tokens], broadcast along all the other axes."""
    shape = [1] * len(axes)
    shape[batch_axis] = len(real)
    if token_axis is not None:
        shape[token_axis] = real.shape[1]
        real = real.T if token_axis < batch_axis else real
    return np.broadcast_to(real.reshape(shape), [each.extent for each in axes])
