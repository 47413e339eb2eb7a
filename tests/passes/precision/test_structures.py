"""Branches, loops, functions, and models that were converted or fused before."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.passes.precision.models import WIDTH, between_layers, build
from tests.passes.precision.support import (
    cast_pairs,
    converted,
    float16_interface,
    kept,
    stored_types,
)
from tests.support import count, example, rule, to_float16

SQUARE, ROWS = (WIDTH, WIDTH), f"float[B,S,{WIDTH}]"


def test_each_branch_is_measured():
    body = f"""h = MatMul(x, w) y = If(flag) <
        then_branch = small () => ({ROWS} a) {{ a = MatMul(h, w_small) }},
        else_branch = large () => ({ROWS} b) {{
            u = Mul(h, k) v = MatMul(u, w_large) b = Div(v, k) }}>"""
    weights = dict.fromkeys(("w", "w_small", "w_large"), SQUARE)
    half, report = converted(build(f"{ROWS} x, bool flag", f"{ROWS} y", body, k=1e6, **weights))
    assert [stored_types(half)[name] for name in weights] == ["float16", "float16", "float32"]
    assert kept(report)["v"] == "for large values"


def test_a_branch_that_never_ran_stays_in_float32():
    body = f"""top = ReduceMax <keepdims = 0> (h) rare = Greater(top, k) z = If(rare) <
        then_branch = never () => ({ROWS} a) {{ a = MatMul(h, w) }},
        else_branch = always () => ({ROWS} b) {{ b = Relu(h) }}>"""
    half, report = converted(between_layers(body, k=100.0, w=SQUARE))
    assert kept(report) == {"a": "as no input reached them"}
    assert stored_types(half)["w"] == "float32"


@pytest.mark.parametrize(("growth", "dtype"), [(2.0, "float16"), (50.0, "float32")])
def test_a_loop_is_measured_on_every_turn(growth, dtype):
    body = f"""last, each = Loop(turns, yes, h) <
        body = turn (int64 i, bool go, {ROWS} s) => (bool again, {ROWS} t, {ROWS} row) {{
            again = Identity(go) t = MatMul(s, w) row = Tanh(s) }}>
        top = ReduceMax <keepdims = 0> (each, first) small = Div(last, k) z = Add(top, small)"""
    constants = {"turns": 3, "yes": True, "first": [0], "k": growth**3}
    half, _ = converted(between_layers(body, w=np.eye(WIDTH) * growth, **constants))
    assert stored_types(half)["w"] == dtype


def test_a_function_converts_for_one_call_and_not_for_another():
    function = """<domain: "local", opset_import: ["": 18]>
        Layer (a, m) => (c) { p = MatMul(a, m) c = Relu(p) }"""
    body = "s = local.Layer(h, w_small) u = Mul(s, k) v = local.Layer(u, w_large) z = Div(v, k)"
    model = between_layers(body, functions=function, k=1e6, w_small=SQUARE, w_large=SQUARE)
    types = stored_types(converted(model)[0])
    assert (types["w_small"], types["w_large"]) == ("float16", "float32")


def test_inputs_and_outputs_keep_their_types():
    body = "h = MatMul(x, w) y = MatMul(h, w)"
    half, _ = converted(build(f"{ROWS} x", f"{ROWS} y, {ROWS} h, {ROWS} x", body, w=SQUARE))
    assert [value.name for value in half.graph.output] == ["y", "h", "x"]
    assert float16_interface(half) == []
    assert stored_types(half) == {"w": "float16"}


@pytest.mark.parametrize("before", [None, {"device": "cpu"}, {"shared_cache": 64}], ids=str)
def test_only_caches_become_float16(before):
    model = example("decoder") if before is None else fuse_sdpa(example("decoder"), **before)
    half, report = converted(model, guards=False)
    names = (value.name for value in (*model.graph.input, *model.graph.output))
    caches = [name for name in names if name.endswith((".key", ".value"))]
    assert float16_interface(half) == list(report.float16.caches) == caches != []
    assert cast_pairs(half) == []


def test_a_model_that_skips_padding_converts_without_cuda():
    model = fuse_sdpa(example("encoder"), skip_padding=True)
    half, report = converted(model)
    assert count(half, "PackedMultiHeadAttention") == 2
    assert not any("Attention" in name for name in kept(report))


def test_a_model_in_16_bits_gets_a_notice_and_no_more():
    attention = to_float16(rule("textbook"))
    report = analyze(attention, float16=True)
    assert report.float16 is None
    assert "in 16 bits already" in str(report)
    assert fuse_sdpa(attention, float16=True).graph == fuse_sdpa(attention).graph
