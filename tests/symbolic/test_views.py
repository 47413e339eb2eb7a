"""Views, written out by the builder, against NumPy."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.symbolic.views import View
from tests.support import session


@pytest.mark.parametrize("seed", range(150))
def test_views_equal_numpy(seed):
    random = np.random.default_rng(seed)
    source = array = random.standard_normal((2, 3, 4, 6), np.float32)
    value = ir.val("x", ir.DataType.FLOAT, source.shape)
    view = View.of(value, source.shape)
    for step in random.integers(4, size=6):
        if step == 0:
            order = random.permutation(array.ndim).tolist()
            view, array = view.transpose(order), array.transpose(order)
        elif step == 1:
            first = int(random.choice([n for n in (1, 2, 3, 4, 6) if array.size % n == 0]))
            array = array.reshape(first, 1, -1, 2 - array.size // first % 2)
            view = view.reshape(array.shape)
        elif step == 2:
            array = np.broadcast_to(array, [2 if size == 1 else size for size in array.shape])
            view = view.expand(array.shape)
        elif array.shape[-1] > 2 and (part := view.cut(array.ndim - 1, 1, 3)):
            view, array = part, array[..., 1:3]
    serials = iter(range(999))
    builder = Builder(18, lambda role: f"{role}{next(serials)}")
    output = builder.op("Identity", builder.view(view))
    output.dtype = ir.DataType.FLOAT
    graph = ir.Graph([value], [output], nodes=builder.nodes, opset_imports={"": 18}, name="g")
    proto = ir.to_proto(ir.Model(graph, ir_version=9))
    np.testing.assert_array_equal(session(proto).run(None, {"x": source})[0], array)
