"""Lay out the weights of all experts as MoE and QMoE want them.

These are ordinary nodes. A later stage stores their results, one tensor at a time as it is written.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Coding, Layer
from onnx_sdpa_fuse.symbolic.views import View, base_value

# Holds every code with its offset, and a pair of small ones.
_WORKING_TYPE = ir.DataType.INT16


class Stacker:
    """Joins one of the two layers. `layers` has, for each network, its parts of that layer."""

    def __init__(
        self, builder: Builder, layers: Sequence[Sequence[Layer]], experts: int, facts: Facts
    ) -> None:
        self._builder, self._layers, self._experts, self._facts = builder, layers, experts, facts
        self._first = layers[0][0]
        self._outputs = len(self._first.outputs) * len(layers[0])

    def matrices(self, dtype: ir.DataType) -> ir.Value:
        return self._tensor(0, dtype)

    def biases(self, dtype: ir.DataType) -> ir.Value | None:
        if not any(layer.biases for parts in self._layers for layer in parts):
            return None
        pieces = [[self._bias(layer, dtype) for layer in parts] for parts in self._layers]
        return self._reshaped(self._joined(pieces), self._outputs)

    def codes(self, coding: Coding) -> ir.Value:
        if coding.unpacked is None:
            return self._tensor(0, ir.DataType.UINT8)
        codes = self._tensor(0, _WORKING_TYPE)
        return self._packed(codes, (self._outputs, self._first.inputs), coding)

    def scales(self, coding: Coding, dtype: ir.DataType) -> ir.Value:
        scales = self._tensor(1, dtype)
        return scales if coding.block else self._reshaped(scales, self._outputs)

    def zero_points(self, coding: Coding) -> ir.Value | None:
        if not coding.has_zero_points:
            return None
        if coding.unpacked is None:
            return self._tensor(2, ir.DataType.UINT8)
        points = self._tensor(2, _WORKING_TYPE)
        if coding.block is None:
            return self._packed(self._reshaped(points, self._outputs), (self._outputs,), coding)
        return self._packed(points, (self._outputs, self._first.inputs // coding.block), coding)

    def _tensor(self, index: int, dtype: ir.DataType) -> ir.Value:
        def piece(layer: Layer) -> ir.Value:
            return self._kept([stack.tensors[index] for stack in layer.stacks], layer, dtype)

        return self._joined([[piece(layer) for layer in parts] for parts in self._layers])

    def _bias(self, layer: Layer, dtype: ir.DataType) -> ir.Value:
        if layer.biases:
            return self._kept(layer.biases, layer, dtype)
        experts = sum(stack.tensors[0].shape[0] for stack in layer.stacks)
        return self._builder.filled((experts, len(layer.outputs), 1), 0, dtype)

    def _kept(self, views: Sequence[View], layer: Layer, dtype: ir.DataType) -> ir.Value:
        """Return the experts of `views` as one tensor, with only the outputs that `layer` keeps."""
        builder, kept = self._builder, layer.outputs
        whole = self._one_after_another([self._typed(view, dtype) for view in views])
        if len(kept) == layer.stacks[0].outputs:
            return whole
        bounds = (kept.start, kept.stop, 1, kept.step)
        return builder.op("Slice", whole, *(builder.shape((each,)) for each in bounds))

    def _typed(self, view: View, dtype: ir.DataType) -> ir.Value:
        """Cast first, as no runtime rearranges a tensor of 4 bits."""
        base = base_value(view)
        if self._facts.dtype(base) != dtype:
            assert view.base is base
            view = View(self._builder.cast(base, dtype), view.base_shape, view.axes)
        return self._builder.view(view)

    def _joined(self, pieces: Sequence[Sequence[ir.Value]]) -> ir.Value:
        """The operator wants a row of the gate, then one of the other factor, and so on."""
        parts = [self._one_after_another(each) for each in zip(*pieces, strict=True)]
        if len(parts) == 1:
            return parts[0]
        side_by_side = self._builder.op("Concat", *parts, axis=2)
        return self._reshaped(side_by_side, self._outputs, -1)

    def _one_after_another(self, values: Sequence[ir.Value]) -> ir.Value:
        return self._builder.op("Concat", *values, axis=0) if len(values) > 1 else values[0]

    def _reshaped(self, value: ir.Value, *sizes: int) -> ir.Value:
        return self._builder.op("Reshape", value, self._builder.shape((self._experts, *sizes)))

    def _packed(self, codes: ir.Value, sizes: tuple[int, ...], coding: Coding) -> ir.Value:
        """Return unsigned bytes. Of two codes in one, the first has the low bits."""
        builder = self._builder
        if coding.unpacked is not None and coding.unpacked.is_signed():
            middle = builder.constant(2 ** (coding.bits - 1), _WORKING_TYPE)
            codes = builder.op("Add", codes, middle)
        if coding.bits == 4:
            *rows, length = sizes
            if length % 2:
                padding = builder.filled((self._experts, *rows, 1), 0, _WORKING_TYPE)
                codes = builder.op("Concat", codes, padding, axis=-1)
            end, axis, step = (builder.shape((each,)) for each in (length + 1, -1, 2))
            low, high = (
                builder.op("Slice", codes, builder.shape((start,)), end, axis, step)
                for start in (0, 1)
            )
            shifted = builder.op("Mul", high, builder.constant(16, _WORKING_TYPE))
            codes = builder.op("Add", low, shifted)
        return builder.cast(codes, ir.DataType.UINT8)
