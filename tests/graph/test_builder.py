"""Sizes and views, computed by the builder's nodes."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View
from tests.support import OPERATIONS, session


@pytest.mark.parametrize("opset", [11, 23])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_derived_sizes_are_computed_at_run_time(operation, opset):
    x = ir.val("x", ir.DataType.FLOAT, ["A", "B"])
    first, second = (sizes.of(sizes.Symbol("?", source=x, position=axis)) for axis in (0, 1))
    serials = itertools.count()
    builder = Builder(opset, lambda role: f"{role}{next(serials)}")
    output = builder.shape((sizes.derive(operation, first, second), 2 * first * second + 3))
    graph = ir.Graph([x], [output], nodes=builder.nodes, opset_imports={"": opset}, name="g")
    run = session(ir.to_proto(ir.Model(graph, ir_version=9))).run
    for a, b in ((6, 1), (1, 1), (4, 4), *[(1, 5)] * (operation != "quotient")):
        (found,) = run(None, {"x": np.zeros((a, b), "f")})
        assert found.tolist() == [OPERATIONS[operation](a, b), 2 * a * b + 3]


@pytest.mark.parametrize("rank", [3, 8, 9, 10, 14])
@pytest.mark.parametrize("seed", range(4))
def test_no_transpose_has_more_axes_than_cuda_takes(rank, seed):
    shape, order = (3, *[2] * (rank - 1)), np.random.default_rng(seed).permutation(rank).tolist()
    x, serials = ir.val("x", ir.DataType.FLOAT, shape), itertools.count()
    builder = Builder(18, lambda role: f"{role}{next(serials)}")
    output = builder.op("Neg", builder.view(View.of(x, shape).transpose(order)))
    ranks = [len(e.attributes["perm"].value) for e in builder.nodes if e.op_type == "Transpose"]
    assert max(ranks, default=0) <= 8
    assert rank > 8 or len(ranks) <= 1
    graph = ir.Graph([x], [output], nodes=builder.nodes, opset_imports={"": 18}, name="g")
    array = np.arange(np.prod(shape), dtype="f").reshape(shape)
    (found,) = session(ir.to_proto(ir.Model(graph, ir_version=9))).run(None, {"x": array})
    assert np.array_equal(-found, array.transpose(order))
