"""How much memory an original needs that copies its experts' weights for each token.

A layer of Qwen3-30B-A3B copies 100 MB for one token, so the usual inputs would fit no machine.
"""

import math

import onnx_ir as ir

from onnx_sdpa_fuse.check.samples.dimensions import Sizing
from onnx_sdpa_fuse.facts.linear import gathers_matrices
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Atom, Shape, Symbol

# The bytes of one copy. onnxruntime's arena may hold a few times as much.
LARGEST_COPY = 2**30


class WeightCopies:
    def __init__(self, analyses: Analyses) -> None:
        self._copies: set[tuple[Shape, ir.DataType]] = {
            (facts.shape(node.outputs[0]), facts.dtype(node.outputs[0]) or FLOAT)
            for graph, facts in analyses.facts.items()
            for node in graph
            if gathers_matrices(node, facts) and facts.has_shape(node.outputs[0])
        }

    def __bool__(self) -> bool:
        return bool(self._copies)

    def excess(self, sizing: Sizing) -> float:
        """Return by how many bytes the largest copy is too large for inputs of these sizes."""

        def size_of(atom: Atom) -> int:
            if isinstance(atom, Symbol) and atom.source in sizing.shapes and not atom.is_element:
                return sizing.shapes[atom.source][atom.position]
            return 1

        largest = 0.0
        for shape, dtype in self._copies:
            lengths = (sizes.substitute(size, size_of) for size in shape)
            elements = math.prod(each for each in lengths if isinstance(each, int))
            largest = max(largest, elements * dtype.itemsize)
        return max(0.0, largest - LARGEST_COPY)
