"""Carry a `TypeChoice` out: change the types of values, and put a Cast wherever two types meet."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.bias import note_measured_level
from onnx_sdpa_fuse.facts.idle import cast_source
from onnx_sdpa_fuse.facts.ranges import FILL, LARGEST, Magnitudes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit, remove_unused
from onnx_sdpa_fuse.graph.queries import graph_of, kind, mark_new, operand
from onnx_sdpa_fuse.graph.tensors import FLOAT, ConvertedTensor, stored_tensor
from onnx_sdpa_fuse.passes.precision.choice import INDIFFERENT, TypeChoice, convertible_inputs
from onnx_sdpa_fuse.precisions import HALF


class _TypedUse(NamedTuple):
    """The type in which a node wants one of its inputs."""

    node: ir.Node
    position: int
    dtype: ir.DataType


def retype(
    model: ir.Model, edit: Edit, choice: TypeChoice, facts: Facts, magnitudes: Magnitudes
) -> None:
    """Convert `model` in place."""
    _Retyper(edit, choice, facts, magnitudes).run(model.graph)


class _Retyper:
    def __init__(
        self, edit: Edit, choice: TypeChoice, facts: Facts, magnitudes: Magnitudes
    ) -> None:
        self._edit, self._choice, self._facts, self._magnitudes = (
            edit,
            choice,
            facts,
            magnitudes,
        )
        self._half = set(choice.half_values)
        self._builders: dict[ir.Graph, Builder] = defaultdict(edit.new_builder)

    def run(self, graph: ir.Graph) -> None:
        nodes = list(graph.all_nodes())
        outputs = [(graph, [value in self._choice.half_outputs for value in graph.outputs])]
        outputs += [pair for node in nodes for pair in self._body_outputs(node)]
        casts = [node for node in nodes if kind(node) in operators.CASTS]
        uses = [use for node in nodes for use in self._typed_uses(node)]
        replaced = [operand(node, position) for node, position, _ in uses]
        self._narrow_at_the_source(uses)
        for node, position, dtype in uses:
            node.replace_input_with(position, self._for_input(node, position, dtype))
        for node, level in self._choice.hiding.items():
            note_measured_level(node, level)
        for node in casts:
            self._keep_its_result_type(node)
            self._bypass_if_idle(node)
        for value in self._half:
            if value.type is not None or kind(value.producer()) == operators.PACKED_MULTI_HEAD:
                value.type = ir.TensorType(HALF.dtype)
        for each, are_half in outputs:
            self._cast_outputs(each, are_half)
        for each, builder in self._builders.items():
            each.extend(builder.nodes)
        remove_unused([*replaced, *(node.outputs[0] for node in casts)])

    def _dtype(self, value: ir.Value) -> ir.DataType | None:
        return HALF.dtype if value in self._half else self._facts.dtype(value)

    def _body_outputs(self, node: ir.Node) -> Iterator[tuple[ir.Graph, list[bool]]]:
        """For each graph in `node`, which of its outputs must be float16."""
        are_half = [value in self._half for value in node.outputs]
        for body in queries.subgraphs(node):
            condition = [False] if len(body.outputs) > len(are_half) else []  # That of a Loop.
            yield body, condition + are_half

    def _keep_its_result_type(self, cast: ir.Node) -> None:
        """A CastLike must not follow its second input to float16."""
        if kind(cast) == "CastLike" and operand(cast, 1) in self._half:
            cast.op_type = "Cast"
            cast.attributes.add(ir.AttrInt64("to", FLOAT))
            cast.resize_inputs(1)

    def _bypass_if_idle(self, cast: ir.Node) -> None:
        """The model's own Cast to float16, of what is float16 now."""
        if operand(cast) in self._half and self._facts.dtype(cast.outputs[0]) == HALF.dtype:
            for user, position in list(cast.outputs[0].uses()):
                user.replace_input_with(position, operand(cast))

    def _typed_uses(self, node: ir.Node) -> Iterator[_TypedUse]:
        half = dict(
            convertible_inputs(node, self._facts) if node in self._choice.half_nodes else ()
        )
        if kind(node) == "Loop":
            carried = enumerate(queries.subgraphs(node)[0].inputs)
            half = {position: value for position, value in carried if value in self._half}
        for position, value in enumerate(() if kind(node) in INDIFFERENT else node.inputs):
            if value is not None and self._facts.dtype(value) == FLOAT:
                yield _TypedUse(node, position, HALF.dtype if position in half else FLOAT)

    def _narrow_at_the_source(self, uses: list[_TypedUse]) -> None:
        """Store or cast in float16 what nothing reads in float32."""
        readers: dict[ir.Value, list[bool]] = defaultdict(list)
        for node, position, dtype in uses:
            is_plain = dtype == HALF.dtype and (node, position) not in self._choice.masks
            readers[operand(node, position)].append(is_plain)
        for value, are_half in readers.items():
            is_cast = any(kind(node) in operators.CASTS for node in value.consumers())
            if all(are_half) and not (is_cast or value.is_graph_output() or value in self._half):
                self._half.update([value] if self._narrowed(value) else ())

    def _narrowed(self, value: ir.Value) -> bool:
        node, tensor = value.producer(), stored_tensor(value)
        if tensor is not None and node is None:
            value.const_value = ConvertedTensor(tensor, HALF.dtype)
        elif tensor is not None and node is not None:
            node.attributes.clear()
            node.attributes.add(ir.AttrTensor("value", ConvertedTensor(tensor, HALF.dtype)))
            value.const_value = None
        elif node and kind(node) == "Cast" and self._dtype(operand(node)) != HALF.dtype:
            node.attributes.add(ir.AttrInt64("to", HALF.dtype))
        else:
            return False
        return True

    def _for_input(self, node: ir.Node, position: int, dtype: ir.DataType) -> ir.Value:
        value, builder = operand(node, position), self._builders[graph_of(node)]
        fill = self._choice.masks.get((node, position))
        if fill is not None and dtype == HALF.dtype and value not in self._half:
            return self._as_mask(value, fill, builder)
        if (node, position) in self._choice.rounded:
            is_term = kind(node) == "Add"
            half = (
                self._as_mask(value, FILL, builder)
                if is_term
                else self._cast(value, HALF.dtype, builder)
            )
            return builder.cast(half, FLOAT)
        return self._cast(value, dtype, builder)

    def _as_mask(self, value: ir.Value, fill: float, builder: Builder) -> ir.Value:
        if (number := self._facts.number(value)) is not None:
            number = number if math.isinf(number) else min(max(number, fill, -LARGEST), -FILL)
            return builder.constant(np.full_like(self._facts.data(value), number), HALF.dtype)
        if value in self._half:
            return value
        if fill > -math.inf:
            extremes = self._magnitudes.extremes(value)
            value = builder.op("Max", value, builder.constant(fill))
            if extremes is not None and extremes.above > -FILL:  # A mask that is subtracted.
                value = builder.op("Min", value, builder.constant(-FILL))
        return builder.cast(value, HALF.dtype)

    def _cast(self, value: ir.Value, dtype: ir.DataType, builder: Builder) -> ir.Value:
        if (existing := cast_source(value, dtype, self._dtype)) is not None:
            return existing
        if (data := self._facts.raw(value).data) is not None and value in self._facts.constants:
            return builder.constant(data, dtype)
        return builder.cast(value, dtype)

    def _cast_outputs(self, graph: ir.Graph, are_half: list[bool]) -> None:
        builder = self._builders[graph]
        for position, (value, is_half) in enumerate(
            zip(list(graph.outputs), are_half, strict=True)
        ):
            dtype = HALF.dtype if is_half else FLOAT
            if self._facts.dtype(value) != FLOAT or self._dtype(value) == dtype:
                continue
            result = ir.val(self._edit.names("cast"), dtype, value.shape)
            name = self._edit.names("Cast")
            builder.nodes.append(
                mark_new(ir.node("Cast", [value], {"to": dtype}, outputs=[result], name=name))
            )
            graph.outputs[position] = result
            if value.producer() is not None:
                result.name, value.name = value.name, result.name
