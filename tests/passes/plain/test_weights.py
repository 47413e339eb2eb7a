"""Weights that a pass has changed end as initializers, and are computed only when written."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.files import loading, protos, saving
from onnx_sdpa_fuse.graph import computed
from onnx_sdpa_fuse.graph.queries import mark_new
from onnx_sdpa_fuse.graph.tensors import slots
from onnx_sdpa_fuse.passes.plain.weights import store_weights
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.rewriting.proposal import commit
from tests.support import assert_same_outputs, count, example, nodes, parse, with_weights

FEEDS = [{"x": np.random.default_rng(0).standard_normal((3, 8), "f"), "flag": np.array(True)}]


def model_of(body):
    return with_weights(
        parse(
            f"""<ir_version: 9, opset_import: ["": 18]>
            g (float[B,8] x, bool flag) => (float[B,?] y)
            <float[8,8] a, float[8,8] b, float[8] gain, int64[3] many = {{9, 8, 8}}>
            {{ {body} }}"""
        )
    )


def stored(model):
    """Nodes named `new` count as emitted."""
    for node in model.graph.all_nodes():
        mark_new(node, is_new=str(node.name).startswith("new"))
    commit(analyses := analyses_of(model), store_weights(analyses))
    return model


@pytest.mark.parametrize(
    "body",
    [
        "[new0] w = Concat <axis = 1> (a, b) y = MatMul(x, w)",
        "t = Transpose(a) [new0] w = Concat <axis = 1> (t, b) y = MatMul(x, w)",
        "[new0] s = Mul(a, gain) [new1] w = Transpose(s) y = MatMul(x, w)",
        "[new0] u, v = Split <axis = 1, num_outputs = 2> (a) p = MatMul(x, u) q = MatMul(x, v)"
        " y = Sub(p, q)",
    ],
)
def test_new_nodes_on_weights_become_initializers(body):
    model = model_of(body)
    result = protos.to_proto(stored(protos.from_proto(model)))
    assert {node.op_type for node in result.graph.node} <= {"MatMul", "Sub"}
    assert "a" not in {each.name for each in result.graph.initializer}
    assert_same_outputs(model, result, FEEDS)


@pytest.mark.parametrize(
    "body",
    [
        "w = Transpose(a) y = MatMul(x, w)",  # The model's own.
        "[new0] w = Expand(a, many) y = MatMul(x, w)",
        "[new0] w = Transpose(a) p = MatMul(x, a) q = MatMul(w, b) r = MatMul(p, q) y = Neg(r)",
    ],
)
def test_the_file_does_not_grow_for_nothing(body):
    assert store_weights(analyses_of(protos.from_proto(model_of(body)))).emit is None


def test_branches_share_one_copy():
    branch = "g () => (float[B,16] z#) { [new#] w# = Concat <axis = 1> (a, b) z# = MatMul(x, w#) }"
    first, second = (branch.replace("#", number) for number in "12")
    model = model_of(f"y = If(flag) <then_branch = {first}, else_branch = {second}>")
    result = protos.to_proto(stored(protos.from_proto(model)))
    assert count(result, "Concat") == 0
    assert [each.dims for each in result.graph.initializer].count([8, 16]) == 1
    assert_same_outputs(model, result, FEEDS)


def test_external_weights_are_read_only_when_written(tmp_path):
    model = model_of("[new0] w = Concat <axis = 1> (a, b) y = MatMul(x, w)")
    onnx.save(
        copy.deepcopy(model),
        source := tmp_path / "in.onnx",
        save_as_external_data=True,
        location="in.data",
        size_threshold=100,
    )
    loaded = loading.load(source)
    (tmp_path / "in.data").rename(tmp_path / "away")
    assert any(isinstance(each, ir.LazyTensor) for each, _ in slots(stored(loaded)))
    (tmp_path / "away").rename(tmp_path / "in.data")
    saving.write(loaded, tmp_path / "out.onnx", "out.data")
    assert_same_outputs(model, tmp_path / "out.onnx", FEEDS)

    without_data = protos.from_proto(onnx.load(source, load_external_data=False))
    assert store_weights(analyses_of(without_data)).emit is None


def test_joined_layers_have_stored_weights_and_declared_types():
    fused = fuse_sdpa(example("decoder"), device="cpu", layers=True, shared_cache=32)
    initializers = {each.name for each in fused.graph.initializer}
    products = [node for node in nodes(fused.graph) if node.op_type == "MatMul"]
    inferred = onnx.shape_inference.infer_shapes(fused).graph
    typed = {
        e.name for e in (*inferred.value_info, *inferred.output) if e.type.tensor_type.elem_type
    }
    assert sum(node.input[1] in initializers for node in products) == 2 * 5 + 1
    assert all(node.output[0] in typed for node in products)


def chain(step, length):
    steps = " ".join(step.replace("#", str(n)).replace("@", str(n + 1)) for n in range(length))
    return model_of(f"w0 = Neg(a) {steps} [new] w = Transpose(w{length}) y = MatMul(x, w)")


def test_a_value_that_is_read_twice_is_computed_once(monkeypatch):
    model, evaluate, steps = chain("t# = Tanh(w#) w@ = Max(w#, t#)", 12), computed.evaluate, []
    monkeypatch.setattr(computed, "evaluate", lambda *given: steps.append(0) or evaluate(*given))
    result = protos.to_proto(stored(protos.from_proto(model)))
    assert (len(result.graph.node), len(steps)) == (1, 2 * 12 + 2)
    assert_same_outputs(model, result, FEEDS)


def test_a_long_chain_is_left_to_onnxruntime():
    model = chain("w@ = Neg(w#)", 1200)
    assert count(protos.to_proto(stored(protos.from_proto(model))), "Neg") == 1201
