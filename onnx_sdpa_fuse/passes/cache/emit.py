"""A decoder on a shared cache, as nodes."""

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import operand
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.one_row import run_of
from onnx_sdpa_fuse.passes.cache.outputs import mark_outputs
from onnx_sdpa_fuse.passes.cache.runs import Run
from onnx_sdpa_fuse.passes.cache.simple_runs import branches_of
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.routes.branching.choices import Alternative, choose
from onnx_sdpa_fuse.routes.branching.declarations import declare_shapes
from onnx_sdpa_fuse.routes.branching.guarding import branch_afterwards
from onnx_sdpa_fuse.routes.emitter import replacements
from onnx_sdpa_fuse.routes.targets.base import Emitted
from onnx_sdpa_fuse.symbolic.views import View, base_value


def emit_decoder(decoder: Decoder, edit: Edit) -> None:
    _Emitter(decoder, edit).emit()


class _Emitter:
    def __init__(self, decoder: Decoder, edit: Edit) -> None:
        self._decoder, self._analyses, self._edit = decoder, decoder.analyses, edit
        self._facts, self._graph = decoder.analyses.main_facts, decoder.analyses.model.graph
        self._builder = edit.builder(self._graph)
        self._branches = branches_of(decoder, self._builder)
        length = None if decoder.mask else self._given_length()
        self._runs = [run_of(each.decoder, self._builder, length) for each in self._branches]

    def _given_length(self) -> ir.Value:
        if (positions := self._decoder.positions) is None:
            self._graph.inputs.append(ir.val(PAST_LENGTH, INT64, [1]))
            return self._graph.inputs[-1]
        counted = self._builder.cast(positions, INT64)
        return self._builder.op("Gather", counted, self._builder.shape((0,)))

    def emit(self) -> None:
        decoder, edit = self._decoder, self._edit
        meanings = {test: text for each in self._branches for test, text in each.tests.items()}
        if meanings:
            declare_shapes(self._graph, self._facts, edit)
        self._replace_readers_of_the_past()
        for plan in decoder.plans:
            fold_shape_readers(edit, self._analyses, plan.block.bypassed)
        for layer in range(len(decoder.plans)):
            self._emit_block(layer)
        self._runs[-1].finish(edit)
        (wrong_rows,) = self._chosen(lambda run: [run.wrong_rows], BOOL)
        real = self._chosen(lambda run: [run.real], FLOAT)[0] if decoder.mask else None
        mark_outputs(decoder, edit, real, wrong_rows)
        presents = {past: str(present.name) for past, present in decoder.buffers.items()}
        edit.afterwards(functools.partial(self._declare_sizes, presents))
        if meanings:
            branch_afterwards(self._analyses, meanings, edit)

    def _chosen(
        self, values_of: Callable[[Run], Sequence[ir.Value]], dtype: ir.DataType
    ) -> Sequence[ir.Value]:
        """Return the values of the branch that serves the run."""
        pairs = zip(self._branches, self._runs, strict=True)
        options = [Alternative(tuple(branch.tests), values_of(run)) for branch, run in pairs]
        chosen = choose(self._builder, options)
        for value in chosen:
            value.dtype = dtype
        return chosen

    def _replace_readers_of_the_past(self) -> None:
        builder, readers = self._builder, self._decoder.past_readers
        (columns,) = self._chosen(lambda run: [run.columns], INT64)
        for value, position in readers.positions.items():
            self._edit.replace(value, position(builder, columns))
        for (node, index), position in readers.numbers.items():
            self._edit.replace_input(node, index, position(builder, columns))
        for node, index in readers.sizes:
            data = self._facts.data(operand(node, index))
            vector = builder.shape(tuple(data.flat))
            self._edit.replace_input(node, index, builder.reshape(vector, (data.size,), data.shape))

    def _emit_block(self, layer: int) -> None:
        block = self._decoder.plans[layer].block
        assert block.cache is not None
        rows, *present = self._chosen(lambda run: run.attend(layer), block.dtype)
        output = View.by_head(rows, (*block.shape[:3], block.value_size))
        found = replacements(self._builder, block, Emitted(output, tuple(present)))
        outputs = (self._decoder.buffers[base_value(each)] for each in block.cache.past)
        for old, new in (dict(zip(outputs, present, strict=True)) | found).items():
            self._edit.replace(old, new)

    def _declare_sizes(self, presents: dict[ir.Value, str], model: ir.Model) -> None:
        decoder, outputs = self._decoder, {each.name: each for each in model.graph.outputs}
        for past, present in presents.items():
            _, heads, _, size = self._facts.shape(past)
            assert isinstance(heads, int) and isinstance(size, int)
            shape = ir.Shape([(past.shape or [None])[0], heads, decoder.capacity, size])
            past.shape = outputs[present].shape = shape
        for value in model.graph.inputs if decoder.takes_one_token else ():
            if value.shape is not None and value not in presents and self._facts.has_shape(value):
                pairs = zip(value.shape, self._facts.shape(value), strict=True)
                value.shape = ir.Shape(
                    [1 if size == decoder.tokens.length else dim for dim, size in pairs]
                )
