"""Under `--fast`, experts are fused before they are measured, and routers go into fused nodes."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.calibration import ranges
from onnx_sdpa_fuse.check.judging.cuts import Cut
from onnx_sdpa_fuse.check.judging.routers import Router, find_routers
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.precisions import BRAIN, HALF, SINGLE
from tests import support
from tests.passes.layers.experts import (
    BY_SIGMOIDS,
    ON_THE_CPU,
    assert_agree,
    model_of,
    store,
    stored,
)
from tests.passes.layers.mutations import Mutant
from tests.passes.layers.test_experts import BIASES
from tests.support import assert_close, count, session

SOFTMAX_ROUTERS = {
    "renormalised": [],
    "as they are": [("Div(best, sum)", "Identity(best)")],
    "softmax of the best": [("TopK(shares", "TopK(routed"), ("Div(best, sum)", "Softmax(best)")],
}
IN_GROUPS = [
    BY_SIGMOIDS,
    *((f"float[{old}", f"float[{old.replace('5', '12')}") for old in ("32,5]", "5,48,", "5,32,24")),
    (
        "float[5] steering",
        "float[12] steering, int64[1] a3 = {3},"
        " int64[3] threes = {-1, 4, 3}, int64[2] twelve = {-1, 12}",
    ),
    (
        "top, chosen = TopK(biased, k)",
        "groups = Reshape(biased, threes) leaders, unread = TopK(groups, a2)"
        " merits = ReduceSum <keepdims = 0> (leaders, all) kept, open = TopK(merits, a2)"
        " by_group = Shape(merits) shut = Expand(nothing, by_group) pairs = Shape(open)"
        " ones = Expand(unit, pairs) marks = ScatterElements <axis = 1> (shut, open, ones)"
        " upended = Unsqueeze(marks, all) widened = Expand(upended, a3)"
        " mask = Reshape(widened, twelve) is_open = Cast <to = 9> (mask) is_shut = Not(is_open)"
        " masked = Where(is_shut, lowest, biased) top, chosen = TopK(masked, k)",
    ),
]
SIGMOID_ROUTERS = {
    "with a bias": [BY_SIGMOIDS],
    "not normalised": [BY_SIGMOIDS, ("Div(best, sum)", "Mul(best, factor)")],
    "with an epsilon": [
        BY_SIGMOIDS,
        ("weighing = Div(best, sum)", "s = Add(sum, limit) weighing = Div(best, s)"),
    ],
    "in groups": [
        *IN_GROUPS,
        (
            "weighing = Div(best, sum)",
            "s = Add(sum, tiny) w = Div(best, s) weighing = Mul(w, factor)",
        ),
    ],
}
OTHER_ROUTERS = {
    "the worst": [("TopK(shares", "TopK <largest = 0> (shares")],
    "across tokens": [("shares = Softmax", "shares = Softmax <axis = 0> ")],
    "sum of all": [
        ("shares = Softmax", "shares = Sigmoid"),
        ("Sum(best, all)", "Sum(shares, all)"),
    ],
    "sum over tokens": [("ReduceSum(best, all)", "ReduceSum(best, a0)")],
    "all zero": [("shares = Softmax", "shares = Relu"), ("Div(best, sum)", "Mul(best, nothing)")],
    "other groups at zero": [*IN_GROUPS, ("Where(is_shut, lowest", "Where(is_shut, nothing")],
    "the worst groups": [*IN_GROUPS, ("TopK(merits", "TopK <largest = 0> (merits")],
    "groups without the bias": [*IN_GROUPS, ("Reshape(biased, threes)", "Reshape(shares, threes)")],
    "the shut groups": [*IN_GROUPS, ("Where(is_shut,", "Where(is_open,")],
}


LOGITS, CHOICES = Cut("", "logits", SINGLE.dtype), Cut("", "choices", INT64)


def type_of_node(fused):
    (node,) = (each for each in fused.graph.node if each.op_type == "MoE")
    (dtype,) = {each.data_type for each in fused.graph.initializer if each.name in node.input}
    return dtype


def in_float16(model):
    fused = fuse_sdpa(model, fast=True)
    assert type_of_node(fused) == HALF.dtype
    assert verify(model, fused).passed
    return fused


@pytest.mark.parametrize("name", SOFTMAX_ROUTERS)
def test_a_softmax_router_leaves_only_its_layer(name):
    fused = in_float16(model_of(SOFTMAX_ROUTERS[name]))
    kinds = [each.op_type for each in fused.graph.node]
    inner = kinds[kinds.index("MatMul") : kinds.index("Add")]
    assert [each for each in inner if each not in ("Reshape", "Shape")][:2] == ["MatMul", "MoE"]
    assert count(fused, "TopK") + count(fused, "Mul") == 0
    assert count(fused, "Cast") <= 3  # Those of the model's own input and output.


@pytest.mark.parametrize("name", SIGMOID_ROUTERS)
def test_a_sigmoid_router_becomes_one_node(name):
    fused = in_float16(model := model_of(SIGMOID_ROUTERS[name]))
    assert (count(fused, "MoEGroupRouter"), count(fused, "TopK")) == (1, 0)
    assert_agree(model, fused, 1e-2)


@pytest.mark.parametrize("name", OTHER_ROUTERS)
def test_any_other_router_stays_before_the_node(name):
    model = model_of(OTHER_ROUTERS[name])
    assert_agree(model, fuse_sdpa(model, **ON_THE_CPU))
    fused = fuse_sdpa(model, fast=True)
    assert count(fused, "MoE") == count(fused, "Log") == 1


def test_a_router_in_float32_is_not_rounded_before_it_chooses():
    model = model_of(
        [
            (
                "routed = MatMul(tokens, router)",
                "wide = Cast <to = 1> (tokens) routed = MatMul(wide, router)",
            ),
            (
                "factors = Unsqueeze(weighing",
                "half = Cast <to = 10> (weighing) factors = Unsqueeze(half",
            ),
        ]
    )
    for name in ("first", "second"):
        store(model, name, stored(model, name).astype(np.float16))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = HALF.dtype
    fused = fuse_sdpa(model, fast=True)
    assert count(fused, "MoE") == count(fused, "TopK") == 1


def test_groups_whose_fill_may_tie_with_an_open_expert_keep_their_router():
    model = model_of(OTHER_ROUTERS["other groups at zero"])
    store(model, "steering", np.zeros(12, np.float32))
    assert not count(fuse_sdpa(model, fast=True), "MoEGroupRouter")


def test_sigmoids_far_below_the_epsilon_give_no_weight():
    model = model_of(SIGMOID_ROUTERS["in groups"])
    router = stored(model, "router") * 3
    store(model, "router", router)
    token = np.linalg.lstsq(router.T, -60.0 - np.arange(12) % 4)[0]
    feed = {"x": token.reshape(1, 1, -1).astype(np.float32)}
    fused = fuse_sdpa(model, fast=True)
    assert count(fused, "MoEGroupRouter") == 1
    support.assert_same_outputs(model, fused, [feed], 1e-2)


def test_ranges_are_measured_on_the_fused_node(monkeypatch):
    seen, recorder = [], ranges.RangeRecorder

    def spy(model, *others):
        seen.extend(node.op_type for node in model.graph)
        return recorder(model, *others)

    monkeypatch.setattr(ranges, "RangeRecorder", spy)
    in_float16(model_of([], "looped"))
    assert ("MoE" in seen, "NonZero" in seen) == (True, False)


@pytest.mark.parametrize(("first", "second"), [(60, 1e-3), (1e-3, 1e3)], ids=["large", "tiny"])
def test_values_inside_the_experts_keep_the_node_in_float32(first, second):
    """Its inputs, weights and result all fit float16. The product of gate and factor does not."""
    model = model_of()
    store(model, "first", stored(model, "first") * np.float32(first))
    store(model, "second", stored(model, "second") * np.float32(second))
    assert type_of_node(fuse_sdpa(model, fast=True)) == SINGLE.dtype


@pytest.mark.parametrize("router", [[], SOFTMAX_ROUTERS["as they are"]], ids=["normalised", "not"])
@pytest.mark.parametrize("options", [ON_THE_CPU, {"fast": True}], ids=str)
def test_of_equal_experts_the_first_are_chosen(router, options):
    if "fast" in options and support.PROVIDER != CUDA:
        pytest.skip("needs CUDA")
    model, feed = model_of(BIASES + router), {"x": np.zeros((2, 3, 32), "f")}
    got = session(fuse_sdpa(model, **options), support.PROVIDER).run(None, feed)[0]
    assert_close(session(model).run(None, feed)[0], got, 1e-2)


def test_the_report_names_the_gpus_that_run_it():
    assert "needs Ampere or later" in " ".join(analyze(model_of(), fast=True).notes)


@pytest.mark.parametrize(
    ("changes", "operator", "setting"),
    [
        ([], "MoE", "normalize_routing_weights"),
        ([], "MoE", "k"),
        (IN_GROUPS, "MoEGroupRouter", "topk_group"),
    ],
)
def test_verify_finds_a_wrong_node_though_it_pins_the_router(changes, operator, setting):
    fused = fuse_sdpa(model := model_of(changes), fast=True)
    (node,) = (each for each in fused.graph.node if each.op_type == operator)
    next(each for each in node.attribute if each.name == setting).i -= 1
    assert not verify(model, fused).passed


def test_a_pinned_router_keeps_its_winners_through_rounding():
    logits = np.array([[2.0001, 2.0003, 5, 2.0002], [0, 0, 0, 0]], "f")
    rounded = Router(LOGITS, 2, HALF.dtype).decisive({LOGITS.output: logits}).astype("e")
    assert (rounded >= np.sort(rounded)[:, -2:-1]).tolist() == [[0, 1, 1, 0], [1, 1, 0, 0]]
    np.testing.assert_allclose(rounded, logits, atol=5e-3)


def test_the_original_decides_only_near_ties_of_a_pinned_router():
    logits = np.array([[0.0101, 0.0103, -1], [0.01, 0.1, -1]], "f")
    exposed = {LOGITS.output: logits, CHOICES.output: np.array([[0], [0]])}
    pinned = Router(LOGITS, 1, HALF.dtype, CHOICES).decisive(exposed)
    assert pinned.astype("e").argmax(-1).tolist() == [0, 1]


def test_a_router_in_a_branch_of_the_model_is_not_pinned():
    mutant = Mutant(model_of(), np.random.default_rng(0))
    mutant.model = model_of()
    mutant.graph, mutant.random = mutant.model.graph, SimpleNamespace(integers=lambda count: 0)
    mutant.move_into_branch()
    fused = fuse_sdpa(mutant.model, fast=True)
    assert count(fused, "MoE") == 2
    assert find_routers(ir.from_proto(fused), ir.from_proto(mutant.model)) == []


def test_a_model_in_bfloat16_keeps_its_type():
    in_float32 = (
        ("Softmax(routed)", "Softmax(wide)"),
        ("shares =", "wide = Cast <to = 1> (routed) shares ="),
    )
    model = model_of(
        [
            *in_float32,
            ("weighing = Div(best, sum)", "w = Div(best, sum) weighing = Cast <to = 16> (w)"),
        ],
        opset=21,
    )
    for name in [each.name for each in model.graph.initializer if each.data_type == SINGLE.dtype]:
        store(model, name, stored(model, name).astype(BRAIN.dtype.numpy()))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = BRAIN.dtype
    fused = fuse_sdpa(model, fast=True)
    assert type_of_node(fused) == BRAIN.dtype
    assert count(fused, "TopK") == 0
    assert verify(model, fused).passed
