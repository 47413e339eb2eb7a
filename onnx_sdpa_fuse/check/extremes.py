"""The highest and lowest number that each value of a model takes, also in branches and loops."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.check.sessions import CUDA, Feed, Session, as_file, seed_random_nodes
from onnx_sdpa_fuse.check.stand_ins import needs_cuda, replace_cuda_operators
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.graph import queries, validation
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.copies import Copier, copy_of
from onnx_sdpa_fuse.graph.queries import PREFIX, kind, opset_of
from onnx_sdpa_fuse.passes.float16.ranges import Extremes

_OUTPUT = f"{PREFIX}extremes"
_UNREACHED = -1.0


class Meter:
    """Runs a copy of a model that also gives the extremes of its `watched` values.

    onnxruntime's CPU provider computes float16 nodes in float32, and skips the casts between them.
    In the copy, watched float16 values are really rounded, and so overflow as on a GPU.
    """

    def __init__(
        self, model: ir.Model, watched: Callable[[ir.Value], bool], provider: str, scratch: Path
    ) -> None:
        self.extremes: dict[ir.Value, Extremes] = {}  # In the order of the graph.
        copier, facts = Copier(), infer(model)
        probed = copy_of(model, copier)
        self._originals = {copy: value for value, copy in copier.copies.items()}
        self._facts, self._watched, self._opset = facts[model.graph], watched, opset_of(model)
        self._names = (f"{_OUTPUT}_{serial}" for serial in itertools.count())
        for value in (value for node in probed.graph.all_nodes() for value in node.outputs):
            value.shape = None  # onnxruntime reuses buffers by these, and exporters mislabel them.
        self._values, vector = self._instrument(probed.graph)
        vector.name = _OUTPUT
        probed.graph.outputs.append(vector)
        validation.sort(probed.graph)
        if provider != CUDA and needs_cuda(probed):
            replace_cuda_operators(probed)
        seed_random_nodes(probed)
        path = as_file(probed, Path(tempfile.mkdtemp(dir=scratch)), "metered")
        self._session = Session(
            path, provider, exact=True, optimise=False, packs_weights=False, keeps_order=True
        )

    def run(self, feed: Feed) -> Feed:
        """The model's own outputs. `extremes` grows by what this run has reached."""
        outputs = self._session.run(feed)
        pairs = np.nan_to_num(outputs.pop(_OUTPUT)[1:], posinf=np.inf).reshape(-1, 2).tolist()
        for value, pair in zip(self._values, pairs, strict=True):
            if pair[0] != _UNREACHED:
                self.extremes[value] = Extremes(*map(max, pair, self.extremes.get(value, pair)))
        return outputs

    def _builder(self) -> Builder:
        return Builder(self._opset, lambda role: next(self._names))

    def _instrument(self, graph: ir.Graph) -> tuple[list[ir.Value], ir.Value]:
        """The values watched within `graph`, and a vector of a 0 and then two numbers for each."""
        builder, values = self._builder(), []
        parts = [builder.constant([0])]
        ordered: list[ir.Node] = []  # Measured at once, a value need not stay in memory.
        for node in [None, *graph]:
            ordered += [node] if node is not None else builder.nodes
            made = len(builder.nodes)
            if node is not None and kind(node) in ("If", "Loop"):
                for inner, vector in self._of_bodies(node, builder):
                    values += inner
                    parts.append(builder.slice(vector, 0, 1, 1 + 2 * len(inner)))
            for value in graph.inputs if node is None else node.outputs:
                if value.name and self._watched(self._originals.get(value, value)):
                    values.append(self._originals[value])
                    parts += self._measured(value, builder)
            ordered += builder.nodes[made:]
        result = builder.op("Concat", *parts, axis=0)
        result.dtype = ir.DataType.FLOAT
        graph.extend([*ordered, builder.nodes[-1]])
        return values, result

    def _measured(self, value: ir.Value, builder: Builder) -> list[ir.Value]:
        if self._facts.dtype(self._originals[value]) == ir.DataType.FLOAT16:
            uses = list(value.uses())
            # One node with a float16 kernel, between two without, would be widened too.
            value = builder.op("Identity", builder.op("Identity", value))
            for node, index in uses:
                node.replace_input_with(index, value)
            value = builder.cast(value, ir.DataType.FLOAT)
        flat = builder.op("Reshape", value, builder.shape((-1,)))
        flat = builder.op("Concat", flat, builder.constant([0]), axis=0)
        return [builder.op("ReduceMax", flat), builder.op("Neg", builder.op("ReduceMin", flat))]

    def _of_bodies(
        self, node: ir.Node, builder: Builder
    ) -> Iterator[tuple[list[ir.Value], ir.Value]]:
        """Each body's vector becomes one more output of `node`."""
        bodies = queries.subgraphs(node)
        for body, (values, vector) in [(body, self._instrument(body)) for body in bodies]:
            unreached = [_UNREACHED] * (1 + 2 * len(values))
            node.resize_outputs(len(node.outputs) + 1)
            result = node.outputs[-1]
            result.name = next(self._names)
            for each in bodies:
                each.outputs.append(vector if each is body else self._constant_in(each, unreached))
            if kind(node) == "Loop":  # It has a row for each turn, and there may be none.
                rows = builder.op("Reshape", result, builder.shape((-1, len(unreached))))
                rows = builder.op("Concat", rows, builder.constant([unreached]), axis=0)
                result = builder.op(
                    "Reshape", builder.reduce("ReduceMax", rows, 0), builder.shape((-1,))
                )
            yield values, result

    def _constant_in(self, graph: ir.Graph, content: list[float]) -> ir.Value:
        builder = self._builder()
        value = builder.op("Identity", builder.constant(content))
        value.dtype = ir.DataType.FLOAT
        graph.extend(builder.nodes)
        return value
