"""Makes nodes for any opset from 11 on, and never the same node twice."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.graph import opsets
from onnx_sdpa_fuse.graph.queries import PREFIX, mark_new, record_of
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.operators.records import UNKNOWN
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.permutations import transposes_that_sort
from onnx_sdpa_fuse.symbolic.sizes import Atom, Derived, Shape, Size, Symbol
from onnx_sdpa_fuse.symbolic.views import Base, Copy, Part, View


class Builder:
    """Collects nodes for one graph."""

    def __init__(self, opset: int, names: Callable[[str], str]) -> None:
        self.opset = opset
        self.names = names
        self.nodes: list[ir.Node] = []
        self._made: dict[Hashable, Sequence[ir.Value]] = {}

    def node(
        self,
        op_type: str,
        *inputs: ir.Value | None,
        domain: str = "",
        outputs: int | tuple[bool, ...] = 1,
        **given: Any,
    ) -> Sequence[ir.Value]:
        """Attributes that are None, and absent inputs at the end, are left out.

        `outputs` is their number, or for each whether it is wanted.
        """
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        attributes = {name: value for name, value in given.items() if value is not None}
        settings = ((n, tuple(v) if isinstance(v, list) else v) for n, v in attributes.items())
        key = op_type, domain, inputs, outputs, tuple(settings)
        if key not in self._made:
            name = self.names(op_type)
            wanted = (True,) * outputs if isinstance(outputs, int) else outputs
            values = [
                ir.Value(name=f"{name}_{index}" if is_wanted else "")
                for index, is_wanted in enumerate(wanted)
            ]
            self.nodes.append(
                mark_new(
                    ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
                )
            )
            assert domain == PREFIX or record_of(self.nodes[-1]) is not UNKNOWN, op_type
            self._made[key] = values
        return self._made[key]

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes)[0]

    def call(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Return the first result of an operator that is named with its domain."""
        return self.results(operator, *inputs, **attributes)[0]

    def results(
        self, operator: str, *inputs: ir.Value | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        domain, _, op_type = operator.rpartition(".")
        return self.node(op_type, *inputs, domain=domain, **attributes)

    def constant(self, content: Any, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        array = np.array(content).astype(dtype.numpy())
        key = dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self.node("Constant", value=ir.Tensor(array, dtype))
        return self._made[key][0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", value, to=int(dtype))

    def sum(self, value: ir.Value, axis: int | None = None) -> ir.Value:
        """Over one axis, which stays; or over all, to a scalar."""
        if axis is None:
            return self.op("ReduceSum", value, keepdims=0)
        return self.along("ReduceSum", value, axis)

    def along(self, op_type: str, value: ir.Value, *axes: int) -> ir.Value:
        """A reduction, Squeeze or Unsqueeze, with its axes where this opset wants them."""
        if opsets.takes_axes_as_input(op_type, self.opset):
            return self.op(op_type, value, self.shape(axes))
        return self.op(op_type, value, axes=axes)

    def slice(self, value: ir.Value, axis: int, start: Size, stop: Size) -> ir.Value:
        return self.op("Slice", value, *(self.shape((each,)) for each in (start, stop, axis)))

    def split(self, value: ir.Value, axis: int, lengths: Sequence[Size]) -> Sequence[ir.Value]:
        if opsets.takes_axes_as_input("Split", self.opset):
            return self.node(
                "Split", value, self.shape(tuple(lengths)), axis=axis, outputs=len(lengths)
            )
        return self.node("Split", value, axis=axis, split=tuple(lengths), outputs=len(lengths))

    def filled(self, shape: Shape, number: float, dtype: ir.DataType) -> ir.Value:
        return self.op("Expand", self.constant(number, dtype), self.shape(shape))

    def padded(self, view: View, axis: int, count: Size, dtype: ir.DataType) -> View:
        """`view` with zeros appended along one axis. On CUDA, Pad takes three times as long."""
        if count == 0:
            return view
        before, after = view.shape[:axis], view.shape[axis + 1 :]
        zeros = self.filled((*before, count, *after), 0, dtype)
        value = self.op("Concat", self.view(view), zeros, axis=axis)
        return View.of(value, (*before, view.shape[axis] + count, *after))

    def long_table(self, table: View, rows: Size, dtype: ir.DataType) -> ir.Value:
        """`table` with at least `rows` rows. An operator that rotates wants one for each token,
        though it reads only those at the given positions."""
        is_long = sizes.at_most(rows, table.shape[0])
        return self.view(self.padded(table, 0, 0 if is_long else rows, dtype))

    def range(self, stop: Size, start: Size = 0, dtype: ir.DataType = INT64) -> ir.Value:
        ends = [self.scalar(each) for each in (start, stop, 1)]
        return self.op("Range", *(e if dtype == INT64 else self.cast(e, dtype) for e in ends))

    def shape(self, shape: Shape) -> ir.Value:
        """`shape` as a vector, which onnxruntime computes on the host."""
        if all(isinstance(size, int) for size in shape):
            return self.constant(shape, INT64)
        parts = [self._size(size) for size in shape]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _size(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return self.shape((size,))
        terms = []
        for monomial, count in size.terms.items():
            factors = [self._atom(atom) for atom in monomial]
            if count != 1 or not factors:
                factors.append(self.shape((count,)))
            terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), terms)

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self._made:
            self._made[atom] = [
                self._symbol(atom) if isinstance(atom, Symbol) else self._derived(atom)
            ]
        return self._made[atom][0]

    def _symbol(self, symbol: Symbol) -> ir.Value:
        assert symbol.source is not None
        if symbol.is_element:
            vector = self.op("Reshape", self.cast(symbol.source, INT64), self.shape((-1,)))
        else:
            vector = self.op("Shape", symbol.source)
        return self.op("Gather", vector, self.shape((symbol.position,)))

    def _derived(self, atom: Atom) -> ir.Value:
        assert isinstance(atom, Derived)
        first, second = map(self._size, atom.arguments)
        if atom.operation in ("quotient", "floor"):
            return self.op("Div", first, second)
        if atom.operation == "broadcast":
            return self.op("Where", self.op("Equal", first, self.shape((1,))), second, first)
        comparison = "Less" if atom.operation == "min" else "Greater"
        return self.op("Where", self.op(comparison, first, second), first, second)

    def and_by_comparison(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """`a and b` as `a > not b`. Only the boolean result has the full size."""
        flags = first, self.op("Not", second)
        return self.op("Greater", *(self.cast(each, ir.DataType.FLOAT) for each in flags))

    def zero_or_failure(self, excess: ir.Value, problem: str) -> ir.Value:
        """Return `excess`, a size, through a node that fails on the host unless that is 0.

        onnxruntime's error names the node that failed, so the name says why.
        """
        zero = self.op("Gather", self.shape((0,)), excess)
        if (node := zero.producer()) and problem not in str(node.name):
            node.name = f"{node.name}: {problem}"
        return zero

    def on_device(self, size: Size, dtype: ir.DataType = INT64) -> ir.Value:
        """`size` as a vector of one element that the device writes itself.

        A size that a device node reads as data is otherwise copied, and no CUDA graph allows that.
        """
        if isinstance(size, int):
            return self.constant([size], dtype)
        return self.range(size + 1, size, dtype)

    def scalar(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return self.constant(size, INT64)
        return self.reshape(self.shape((size,)), (1,), ())

    def reshape(self, value: ir.Value, old: Shape, new: Shape) -> ir.Value:
        """Uses 0 and -1 where it can, as a constant shape costs nothing at run time."""
        if old == new:
            return value
        spelled = [
            0 if not isinstance(size, int) and old[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(new)
        ]
        unknown = [axis for axis, size in enumerate(spelled) if not isinstance(size, int)]
        if len(unknown) == 1 and all(
            sizes.at_most(1, new[at]) for at in range(len(new)) if at not in unknown
        ):
            spelled[unknown[0]] = -1
        return self.op("Reshape", value, self.shape(tuple(spelled)))

    def view(self, view: View) -> ir.Value:
        """Write a view out, with at most one Expand, and as a rule at most one Transpose."""
        value, shape = self._base(view.base), view.base_shape
        if view.is_plain:
            return self.reshape(value, shape, view.shape)
        factors, order = view.stored_order()
        for runs, moved in transposes_that_sort(order):
            stored = tuple(sizes.product(factors[at].size for at in run) for run in runs)
            value = self.op("Transpose", self.reshape(value, shape, stored), perm=moved)
            shape = tuple(stored[at] for at in moved)
        if any(factor.stride == 0 for factor in view.factors):
            is_mixed = any(len({f.stride == 0 for f in axis}) > 1 for axis in view.axes)
            split = view.with_axes((factor,) for factor in view.factors) if is_mixed else view
            narrow = split.narrowed().shape
            counts = tuple(1 if a == b else b for a, b in zip(narrow, split.shape, strict=True))
            value = self.op("Expand", self.reshape(value, shape, narrow), self.shape(counts))
            shape = split.shape
        return self.reshape(value, shape, view.shape)

    def converted(self, view: View, dtype: ir.DataType, wanted: ir.DataType) -> ir.Value:
        return self.view(view) if dtype == wanted else self.cast(self.view(view), wanted)

    def rows(self, view: View) -> ir.Value:
        """A view of [batch, heads, length, size], written out as [batch, length, heads * size]."""
        batch, heads, length, size = view.axes
        return self.view(view.with_axes((batch, length, heads + size)))

    def _base(self, base: Base) -> ir.Value:
        match base:
            case Copy(view, shape) if view.shape != shape:
                return self.op("Expand", self.view(view), self.shape(shape))
            case Copy(view):
                return self.view(view)
            case Part(view, start, stop):
                return self.slice(self.view(view), -1, start, stop)
        assert base is not None
        return base
