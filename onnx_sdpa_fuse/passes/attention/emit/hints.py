"""Changes of no meaning, after which onnxruntime finds faster kernels by itself."""

import functools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, operands, produced_by
from onnx_sdpa_fuse.passes.attention.block import Block


def declare_summands(graph: ir.Graph, facts: Facts, names: Callable[[str], str]) -> None:
    """It fuses a residual sum with its norm only if the summands are declared with equal shapes.

    Within a branch it cannot infer that, and a traced model declares nothing.
    """
    named = functools.cache(lambda size: size if isinstance(size, int) else names("size"))
    for node in (each for each in graph if kind(each) == "Add" and facts.is_live(each)):
        summands = operands(node)
        shapes = {facts.shape(each) if facts.has_shape(each) else () for each in summands}
        if len(shapes) > 1 or len(shape := shapes.pop()) != 3 or _are_declared_alike(summands):
            continue
        biased = (
            v for each in summands if (add := produced_by(each, "Add")) for v in operands(add)
        )
        for value in (*summands, *biased):
            dtype, is_inner = facts.dtype(value), value.producer() and not value.is_graph_output()
            if dtype and is_inner and facts.has_shape(value) and facts.shape(value) == shape:
                value.dtype, value.shape = dtype, ir.Shape(map(named, shape))


def _are_declared_alike(values: list[ir.Value]) -> bool:
    first, second = (value.shape for value in values)
    return first is not None and not first.has_unknown_dim() and first == second


def put_biases_second(blocks: Iterable[Block]) -> None:
    """On CUDA, `bias + x` takes half as long again as `x + bias`."""
    for layer in (each for block in blocks for each in block.layers):
        node = produced_by(layer.values[-1], "Add")
        if node and node.inputs[1:] == layer.values[:1]:
            for index, value in enumerate(node.inputs[::-1]):
                node.replace_input_with(index, value)
