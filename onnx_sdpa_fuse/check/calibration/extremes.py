"""The highest and lowest number that each value of a model takes, also in branches and loops."""

import itertools
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.equivalents import replace_faulty_ands, replace_missing_operators
from onnx_sdpa_fuse.check.running.sessions import Feed, Session, seed_random_nodes
from onnx_sdpa_fuse.facts.ranges import Extremes
from onnx_sdpa_fuse.files import saving
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import PREFIX, kind, opset_of
from onnx_sdpa_fuse.graph.tensors import FLOAT

_OUTPUT = f"{PREFIX}extremes"
# Stands for a highest value below the lowest, which no run that reaches a value can give.
_UNREACHED = (-1.0, 1.0)


class Watched(NamedTuple):
    """What a `RangeRecorder` does with the values of a model."""

    measured: Container[ir.Value]
    # onnxruntime's CPU provider computes float16 nodes in float32, and skips the casts between
    # them. These values are really rounded, and so lose digits and overflow as on a GPU.
    rounded: Container[ir.Value] = ()


class RangeRecorder:
    """Runs a model so that it also gives the extremes of its values. The model is used up."""

    def __init__(
        self, model: ir.Model, watched: Watched, provider: Provider, scratch: Path
    ) -> None:
        self.extremes: dict[ir.Value, Extremes] = {}  # In the order of the graph.
        self._watched, self._opset = watched, opset_of(model)
        self._names = (f"{_OUTPUT}_{serial}" for serial in itertools.count())
        for value in (value for node in model.graph.all_nodes() for value in node.outputs):
            value.shape = None  # onnxruntime reuses buffers by these, and exporters mislabel them.
        self._values, vector = self._instrument(model.graph)
        vector.name = _OUTPUT
        model.graph.outputs.append(vector)
        replace_missing_operators(model, provider)
        replace_faulty_ands(model, provider)
        seed_random_nodes(model)
        path = Path(tempfile.mkdtemp(dir=scratch)) / "recorded.onnx"
        saving.write(model, path, "recorded.data", wants_data=True)
        self._session = Session(
            path, provider, exact=True, optimise=False, packs_weights=False, keeps_order=True
        )

    def run(self, feed: Feed) -> Feed:
        """Return the model's own outputs. `extremes` grows by what this run has reached."""
        outputs = self._session.run(feed)
        pairs = np.nan_to_num(outputs.pop(_OUTPUT), posinf=np.inf, neginf=-np.inf).reshape(-1, 2)
        for value, (highest, lowest) in zip(self._values, pairs[1:].tolist(), strict=True):
            if (highest, lowest) != _UNREACHED:
                above, below = self.extremes.get(value, (0.0, 0.0))
                self.extremes[value] = Extremes(max(above, highest), max(below, -lowest))
        return outputs

    def _builder(self) -> Builder:
        return Builder(self._opset, lambda role: next(self._names))

    def _instrument(self, graph: ir.Graph) -> tuple[list[ir.Value], ir.Value]:
        """Return the values measured in `graph`, and a vector of two zeros and their extremes."""
        builder, values = self._builder(), []
        parts = [builder.constant([0, 0])]
        ordered: list[ir.Node] = []  # Measured at once, a value need not stay in memory.
        for node in [None, *graph]:
            ordered += [node] if node is not None else builder.nodes
            made = len(builder.nodes)
            results = list(graph.inputs if node is None else node.outputs)
            if node is not None and kind(node) in ("If", "Loop"):
                for inner, vector in self._of_bodies(node, builder):
                    values += inner
                    parts.append(builder.slice(vector, 0, 2, 2 + 2 * len(inner)))
            for value in (each for each in results if each.name):
                is_rounded = value in self._watched.rounded
                final = _rounded(value, builder) if is_rounded else value
                if value in self._watched.measured:
                    values.append(value)
                    parts += _extremes(builder.cast(final, FLOAT) if is_rounded else final, builder)
            ordered += builder.nodes[made:]
        result = builder.op("Concat", *parts, axis=0)
        result.dtype = FLOAT
        graph.extend([*ordered, builder.nodes[-1]])
        return values, result

    def _of_bodies(
        self, node: ir.Node, builder: Builder
    ) -> Iterator[tuple[list[ir.Value], ir.Value]]:
        """Make each body's vector one more output of `node`."""
        bodies = queries.subgraphs(node)
        for body, (values, vector) in [(body, self._instrument(body)) for body in bodies]:
            unreached = list(_UNREACHED * (1 + len(values)))
            node.resize_outputs(len(node.outputs) + 1)
            result = node.outputs[-1]
            result.name = next(self._names)
            for each in bodies:
                each.outputs.append(vector if each is body else self._constant_in(each, unreached))
            if kind(node) == "Loop":
                result = _over_all_turns(result, unreached, builder)
            yield values, result

    def _constant_in(self, graph: ir.Graph, content: list[float]) -> ir.Value:
        builder = self._builder()
        value = builder.op("Identity", builder.constant(content))
        value.dtype = FLOAT
        graph.extend(builder.nodes)
        return value


def _rounded(value: ir.Value, builder: Builder) -> ir.Value:
    """Identity has a float16 kernel. One alone, between two nodes without, would be widened too."""
    uses = list(value.uses())
    rounded = builder.op("Identity", builder.op("Identity", value))
    for node, index in uses:
        node.replace_input_with(index, rounded)
    return rounded


def _extremes(value: ir.Value, builder: Builder) -> list[ir.Value]:
    flat = builder.op("Reshape", value, builder.shape((-1,)))
    flat = builder.op("Concat", flat, builder.constant([0]), axis=0)  # It may be empty.
    return [builder.op("ReduceMax", flat), builder.op("ReduceMin", flat)]


def _over_all_turns(rows: ir.Value, unreached: list[float], builder: Builder) -> ir.Value:
    """A Loop gives a row for each turn, and there may be none."""
    signs = builder.constant(np.resize([1, -1], len(unreached)))
    rows = builder.op("Reshape", rows, builder.shape((-1, len(unreached))))
    rows = builder.op("Concat", rows, builder.constant([unreached]), axis=0)
    furthest = builder.along("ReduceMax", builder.op("Mul", rows, signs), 0)
    return builder.op("Reshape", builder.op("Mul", furthest, signs), builder.shape((-1,)))
