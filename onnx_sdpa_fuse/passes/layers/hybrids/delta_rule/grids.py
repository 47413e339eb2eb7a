"""The indices of a ScatterND, column by column.

TorchScript writes `x[:, :, i] = y` with a grid that counts through every row and head.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import label, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.constants import Constants
from onnx_sdpa_fuse.symbolic.views import View, merged


class Column(NamedTuple):
    """The indices into one axis of the data."""

    indices: Array | None  # They broadcast to the grid. None if they count up to an open size.
    counts_along: int | None  # The axis of the grid along which they are 0, 1, 2 and so on.


def columns_of(scatter: ir.Node, constants: Constants, facts: Facts) -> list[Column]:
    grid = operand(scatter, 1)
    joined = produced_by(grid, "Concat")
    if joined is None or facts.axis(joined) != facts.rank(grid) - 1:
        return [_known(each) for each in np.moveaxis(constants.whole(grid), -1, 0)]
    if any(facts.shape(each)[-1] != 1 for each in operands(joined)):
        raise UnprovenError(f"the indices of {label(scatter)} are no plain grid")
    views = (trace(each, facts).view for each in operands(joined))
    return [_column(each.with_axes(each.axes[:-1]).narrowed(), constants, facts) for each in views]


def _column(view: View, constants: Constants, facts: Facts) -> Column:
    assert isinstance(view.base, ir.Value), "a trace without cuts ends at a value"
    if counting := produced_by(view.base, "Range"):
        start, stop, step = map(facts.size, operands(counting))
        axes = [axis for axis, factors in enumerate(view.axes) if factors]
        is_whole = len(axes) == 1 and merged(view.axes[axes[0]]) == ((stop, 1),)
        if (start, step) == (0, 1) and is_whole and not isinstance(stop, int):
            return Column(None, axes[0])
    places = np.zeros((), np.int64)
    for size, stride in (factor for axis in view.axes for factor in axis):
        if not (isinstance(size, int) and isinstance(stride, int)):
            raise UnprovenError(f"'{view.base.name}' is known only at run time")
        places = np.add.outer(places, stride * np.arange(size))
    shape = [each for each in view.shape if isinstance(each, int)]
    return _known(constants.whole(view.base).ravel()[places].reshape(shape))


def _known(indices: Array) -> Column:
    indices = np.asarray(indices)
    counts: Sequence[Array] = np.indices(indices.shape, sparse=True)
    along = (axis for axis, each in enumerate(counts) if each.size > 1 and (indices == each).all())
    return Column(indices, next(along, None))
