"""States under `--fast`. The forms of short convolutions are in the rule book."""

import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.cli import main
from tests import support
from tests.check.test_bfloat16 import in_bfloat16
from tests.passes.hybrids.models import delta_rule
from tests.rule_book import SIZES
from tests.support import count, feed_for, rule

HALF, SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def types(values):
    return [each.type.tensor_type.elem_type for each in values]


def test_cuda_takes_the_state_of_a_convolution_as_it_is():
    model = rule("short_convolution")
    fused = fuse_sdpa(model, fast=True)
    assert (count(fused, "CausalConvWithState"), count(fused, "Transpose")) == (1, 0)
    assert types(fused.graph.input) == types(fused.graph.output) == [SINGLE, HALF]
    assert verify(model, fused).passed


def test_equivalent_fails_on_a_state_of_another_length():
    fused = support.runnable(fuse_sdpa(rule("short_convolution"), fast=True))
    fused.graph.input[1].type.tensor_type.shape.dim[2].dim_param = "K"
    with pytest.raises(Exception, match=r"Split|past_state"):
        support.session(fused, support.PROVIDER).run(None, feed_for(fused, SIZES[0] | {"K": 5}))


def test_present_of_a_prompt_has_the_type_that_a_step_takes():
    fused = fuse_sdpa(rule("short_convolution_gated"), float16=True)
    assert types(fused.graph.output) == [SINGLE, HALF]


OPEN_LENGTH = ("float[B,6,4] past", "float[B,6,K] past")


def test_step_takes_a_state_of_open_length_and_is_checked_at_the_usual_one():
    step = ("float[B,S,", "float[B,1,"), (", pads=[3,3]", ""), ("joined_length, time", "end, time")
    model = rule("short_convolution", OPEN_LENGTH, ("[B,6,4] present", "[B,6,L] present"), *step)
    fused = fuse_sdpa(model, layers=True)
    assert count(fused, "CausalConvWithState") == 1
    feeds = [feed_for(model, {"B": 2, "K": length}) for length in (3, 4, 6)]
    support.assert_same_outputs(model, fused, feeds)
    assert all("K=4" in each for each in verify(model, fused).inputs)


def test_convolution_that_stays_is_reported():
    (left,) = analyze(rule("short_convolution", OPEN_LENGTH), layers=True).left_layers
    assert (left.kind, left.name) == ("short convolution", "full")


def test_state_of_the_delta_rule_stays_in_float32():
    projections = "".join(f"{e} = MatMul({e}_in, mixing) " for e in "qkvz")
    changes = [(f"] {each},", f"] {each}_in,") for each in "qkvz"]
    changes += [
        ("q_squares =", f"{projections} q_squares ="),
        ("int64 within", "float[8,8] mixing, int64 within"),
    ]
    model = delta_rule(*changes, steps=2, key=8, value=8)
    fused = fuse_sdpa(model, float16=True)
    assert analyze(model, float16=True).fused[0].dtype == "float16"
    node = next(each for each in fused.graph.node if each.op_type == "GatedDeltaNet")
    around = [
        e.op_type
        for e in fused.graph.node
        if node.input[6] in e.output or node.output[1] in e.input
    ]
    assert around == ["Transpose", "Transpose"]
    assert types(fused.graph.input)[-1] == types(fused.graph.output)[-1] == SINGLE


def test_layers_of_the_gates_become_one_product():
    layers = """
      a = MatMul(x, for_decay)
      b = MatMul(x, for_beta)
      z_rows = MatMul(x, for_gate)
      z = Reshape(z_rows, by_head)
    """
    stored = "float[6,4] for_decay, float[6,4] for_beta, float[6,32] for_gate"
    changes = [
        ("float[B,1,4,8] z,", ""),
        ("float[B,1,4] a, float[B,1,4] b", "float[B,1,6] x"),
        ("int64 within", f"{stored}, int64[4] by_head = {{0, 0, 4, 8}}, int64 within"),
        ("q_squares =", f"{layers} q_squares ="),
    ]
    model = delta_rule(*changes, steps=1, value=8)
    fused = fuse_sdpa(model, layers=True)
    assert (count(fuse_sdpa(model), "MatMul"), count(fused, "MatMul")) == (3, 1)
    support.assert_same_outputs(model, fused, [feed_for(model, {"B": 3})])
    assert fuse_sdpa(fused, layers=True) == fused


def test_convolution_in_bfloat16_converts_though_its_opset_lacks_the_type(tmp_path):
    onnx.save(in_bfloat16(rule("short_convolution")), original := tmp_path / "original.onnx")
    result = tmp_path / "result.onnx"
    assert main([str(original), str(result), "--layers", "--device", "cpu", "--verify"]) == 0


@pytest.mark.parametrize(
    "changes",
    [
        [
            ("float[6] bias, ", "int64[2] others = {0, 2}, "),
            ("full = ", "bias = ReduceMax<keepdims=0>(present, others) full = "),
        ],
        [("float[B,6,4] past", 'float["0","1","2"] past')],
    ],
    ids=["a bias from the present", "axes that are named by their numbers"],
)
def test_a_convolution_in_odd_company_stays_right(changes):
    model = rule("short_convolution", *changes)
    feed = feed_for(rule("short_convolution"), {"B": 2, "S": 5})
    support.assert_same_outputs(model, fuse_sdpa(model, layers=True), [feed])
