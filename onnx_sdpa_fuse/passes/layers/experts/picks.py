"""The choices that one expert of a loop has picked out, and what is read and written for each.

slot, token = NonZero(OneHot(choices)[expert])
"""

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, kind, label, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import stored_array
from onnx_sdpa_fuse.passes.layers.experts.rows import (
    column_behind,
    count,
    either_way,
    maker,
    origin,
    uncast,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.indices import any_index
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View


class Picks:
    """Each pick has a `token`, and a `slot` among that token's choices. Both are symbols."""

    def __init__(self, found: ir.Node, facts: Facts) -> None:
        self._found, self._facts = found.outputs[0], facts
        self.length = facts.shape(self._found)[1]
        choices, self.expert, mask = _mask_behind(operand(found), facts)
        self.choices = origin(choices, facts)
        *rows, chosen = facts.shape(self.choices) or (None,)
        if not isinstance(chosen, int):
            raise UnprovenError("it does not choose a fixed number of experts")
        self.tokens, self.chosen = sizes.product(rows), chosen
        self.token, self.slot = any_index(self.tokens), any_index(chosen)
        by_token = View.of(None, (self.tokens, chosen))
        if (mask.shape, mask.factors) == (by_token.shape, by_token.factors):
            self._coordinates = self.token, self.slot
        elif (mask.shape[::-1], mask.factors) == (
            by_token.shape,
            by_token.transpose((1, 0)).factors,
        ):
            self._coordinates = self.slot, self.token
        else:
            raise UnprovenError("its experts do not pick from the choices of each token")

    def read_from(self, value: ir.Value, width: int) -> tuple[ir.Value, Size]:
        """Return the table that gave `value` a row of `width` for each pick, and that row."""
        facts, node = self._facts, maker(value, self._facts, "Gather", "GatherND")
        if (
            node is None
            or attribute(node, "batch_dims")
            or count(value, facts) != self.length * width
        ):
            raise UnprovenError("an expert reads other rows than those that have chosen it")
        table, indices = operands(node)
        shape = facts.shape(table)
        if kind(node) == "Gather":
            places = [*[0] * facts.axis(node), self._index(indices)]
            is_single = sizes.product(shape[: len(places) - 1]) == 1
        else:
            places, is_single = self._tuples(indices), True
        if not is_single or sizes.product(shape[len(places) :]) != width:
            raise UnprovenError("an expert reads other rows than those that have chosen it")
        row: Size = 0
        for place, size in zip(places, shape, strict=False):
            row = row * size + place
        return table, row

    def check_writes_own_tokens(self, scatter: ir.Node, width: int) -> None:
        facts, (target, indices, rows) = self._facts, operands(scatter)
        shapes = facts.shape(target), facts.shape(rows)
        if kind(scatter) == "ScatterND":
            is_own = self._tuples(indices) == [self.token]
        else:
            copies = maker(indices, facts, "Expand")
            is_own = (
                copies is not None
                and facts.axis(scatter) == 0
                and facts.shape(indices) == facts.shape(copies.outputs[0]) == shapes[1]
                and facts.shape(operand(copies)) == (self.length, 1)
                and self._index(operand(copies)) == self.token
            )
        if not is_own or shapes != ((self.tokens, width), (self.length, width)):
            raise UnprovenError("an expert writes other rows than those that have chosen it")

    def _tuples(self, indices: ir.Value) -> list[Size]:
        """Return the coordinates that each pick has along the last axis of `indices`."""
        facts, size = self._facts, self._facts.shape(indices)[-1]
        if size == 1:
            return [self._index(indices)]
        node = maker(indices, facts, "Concat")
        if node is None or len(node.inputs) != size:
            raise UnprovenError("an expert's indices are not those of its picks")
        if facts.axis(node) != facts.rank(node.outputs[0]) - 1:
            raise UnprovenError("an expert's indices are not those of its picks")
        if any(facts.shape(each)[-1] != 1 for each in operands(node)):
            raise UnprovenError("an expert's indices are not those of its picks")
        return [self._index(each) for each in operands(node)]

    def _index(self, value: ir.Value) -> Size:
        """Return the number that `value` holds for each pick. It is never negative."""
        facts = self._facts
        if count(value, facts) != self.length:
            raise UnprovenError("an expert's indices are not those of its picks")
        if node := maker(value, facts, "Add", "Mul"):
            first, second = map(self._index_or_number, operands(node))
            return first + second if kind(node) == "Add" else first * second
        if repeated := maker(value, facts, "Expand"):
            return self._index_or_number(operand(repeated))
        column, by_pick = column_behind(value, facts), facts.view(self._found).transpose((1, 0))
        if column is None or column.table.base is not by_pick.base:
            raise UnprovenError("an expert's indices are not those of its picks")
        if (column.table.shape[-1], column.table.factors) != (2, by_pick.factors):
            raise UnprovenError("an expert's indices are not those of its picks")
        return self._coordinates[column.at]

    def _index_or_number(self, value: ir.Value) -> Size:
        facts = self._facts
        if (
            facts.is_size(value)
            and count(value, facts) == 1
            and sizes.at_most(0, facts.size(value))
        ):
            return facts.size(value)
        return self._index(value)


def _mask_behind(mask: ir.Value, facts: Facts) -> tuple[ir.Value, int, View]:
    """Return the choices, the expert that `mask` marks among them, and how it lays them out."""
    shape, marks = facts.shape(mask), uncast(mask)
    for choices, expert in either_way(produced_by(marks, "Equal")):
        number = facts.number(expert)
        if number is not None and number.is_integer() and facts.shape(choices) == shape:
            view = trace(choices, facts).view
            if isinstance(view.base, ir.Value):
                return view.base, int(number), view
    column = column_behind(marks, facts)
    table = column.table.base if column else None
    if column is None or not isinstance(table, ir.Value):
        raise UnprovenError("its experts do not pick the tokens that have chosen them")
    choices, experts = _one_hot_behind(table, facts)
    *others, last = column.table.axes
    if last != View.of(None, (experts,)).axes[0]:
        raise UnprovenError("its experts do not pick the tokens that have chosen them")
    # With the experts innermost, the other strides are so many times those among the choices.
    axes = [
        tuple(f._replace(stride=sizes.derive("quotient", f.stride, experts)) for f in axis)
        for axis in others
    ]
    view = View(choices, facts.shape(choices), tuple(axes)).reshape(shape)
    if view.base is not choices:
        raise UnprovenError("its experts do not pick from the choices of each token")
    return choices, column.at, view


def _one_hot_behind(table: ir.Value, facts: Facts) -> tuple[ir.Value, Size]:
    """Return the choices and the number of experts, if the last axis of `table` marks each."""
    marks = uncast(table)
    *rows, experts = facts.shape(marks)
    if node := produced_by(marks, "OneHot"):
        is_last = attribute(node, "axis", -1) in (-1, len(rows))
        if is_last and facts.data(operand(node, 2)).tolist() == [0, 1]:
            return operand(node), experts
        raise UnprovenError(f"{label(node)} does not mark choices with ones along its last axis")
    for choices, every in either_way(produced_by(marks, "Equal")):
        if facts.shape(choices) == (*rows, 1) and _counts_up(every, experts, facts):
            return choices, experts
    raise UnprovenError("its experts do not pick the tokens that have chosen them")


def _counts_up(value: ir.Value, length: Size, facts: Facts) -> bool:
    if not isinstance(length, int) or facts.shape(value)[-1:] != (length,):
        return False
    if run := maker(value, facts, "Range"):
        return [facts.number(each) for each in operands(run)] == [0, length, 1]
    stored = stored_array(origin(value, facts), length)
    return stored is not None and stored.ravel().tolist() == list(range(length))
