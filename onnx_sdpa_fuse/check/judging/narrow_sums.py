"""A stand-in for a device whose products sum in 16 bits, on a provider that sums in float32."""

import math
from collections.abc import Container

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.sums import LONGEST_SAFE_SUM, SUMMING, terms_of
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, kind, opset_of
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.precisions import PRECISIONS, Precision
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

# A sum of n terms errs by this times the root of n, in units of the type's epsilon and of the
# results' root mean square. Measured on WebGPU, from 64 to 4,096 terms: 0.10 to 0.19.
_ERROR_OF_A_TERM = 0.2


class NarrowSums:
    """The products of a model that are in one of `precisions`."""

    def __init__(self, model: ir.Model, precisions: Container[Precision]) -> None:
        """`model` is used up."""
        functions.inline(model)
        self._model, self._facts = model, analyses_of(model).main_facts
        self._terms = {
            node: terms_of(node, self._facts)
            for node in model.graph.all_nodes()
            if kind(node) in SUMMING
            if PRECISIONS.get(self._facts.dtype(node.outputs[0])) in precisions
        }

    @property
    def too_long(self) -> list[ir.Node]:
        """Those whose error no noise can stand for."""
        return [node for node, terms in self._terms.items() if (terms or 0) > LONGEST_SAFE_SUM]

    def with_noise(self) -> ir.Model:
        """Return the model, in which each product errs as much as its running sum would."""
        edit = Edit(self._model, opset_of(self._model))
        for node, terms in self._terms.items():
            builder, result = edit.builder(graph_of(node)), node.outputs[0]
            dtype, readers = self._facts.dtype(result), result.consumers()
            assert dtype is not None
            exact = builder.cast(result, FLOAT)
            squares = builder.op("Mul", exact, exact)
            if self._facts.raw(result).shape != ():
                channels = 1 if kind(node) in operators.CONVOLUTIONS else -1
                squares = builder.along("ReduceMean", squares, channels)
            share = _ERROR_OF_A_TERM * float(dtype.eps) * math.sqrt(terms or LONGEST_SAFE_SUM)
            noise = builder.op("RandomNormalLike", exact, scale=share)
            noisy = builder.op("Add", exact, builder.op("Mul", noise, builder.op("Sqrt", squares)))
            edit.insert_after(result, builder.cast(noisy, dtype), readers)
        edit.commit()
        return self._model
