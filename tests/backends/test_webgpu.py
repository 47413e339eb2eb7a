"""What `--device webgpu` emits, and declines. None of this needs the provider."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa, operators
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.calibration import trial
from onnx_sdpa_fuse.check.judging import narrow_sums
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.routes import parts
from tests import support
from tests.backends.webgpu import bound_to, change_device, layer_norm, layers, model_of, normed
from tests.rule_book import FORMS, feeds_for
from tests.support import (
    assert_close,
    assert_same_outputs,
    count,
    example,
    nodes,
    rule,
    session,
    to_float16,
)

WEBGPU = {"device": "webgpu"}
IGNORED = {"softcap", "local_window_size", "do_rotary", "q_norm_epsilon"}


@pytest.fixture
def without_the_provider(monkeypatch):
    monkeypatch.setattr(trial, "provider_here", lambda wanted: HOST)


@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_a_form_gets_only_what_the_provider_honours(entry):
    fused = fuse_sdpa(entry.model, **WEBGPU)
    assert fused.opset_import[0].version == entry.model.opset_import[0].version
    attentions = [node for node in nodes(fused.graph) if "Attention" in node.op_type]
    assert bool(attentions) == ("soft_cap" not in entry.name)
    for node in attentions:
        assert node.domain == "com.microsoft"
        assert IGNORED.isdisjoint(each.name for each in node.attribute)
        assert not any(node.input[7 if "Group" in node.op_type else 8 :][:4] + node.input[12:])
    assert_same_outputs(entry.model, fused, feeds_for(entry.model)[::4], entry.tolerance)


def test_a_soft_cap_stays_with_its_reason():
    (unfused,) = analyze(rule("soft_cap"), **WEBGPU).unfused
    assert unfused.reason == "No attention operator on WebGPU applies a soft cap."


@pytest.mark.parametrize("operator", [operators.BIAS_SPLIT_GELU, operators.QUANTISED_MOE])
def test_a_kernel_that_is_not_known_to_be_right_is_not_used(operator):
    backend = Options(**WEBGPU).backend
    assert backend.device.provider.runs(operator)
    assert "not known to be right" in backend.objection(operator)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ("8,1500,64", "slower on so many keys"),
        ("9,1500,64", None),
        ("B,1500,64", None),
        ("8,1370,64", None),
        ("8,1020,64", None),
        ("1,8192,64", None),  # Written out, its scores could not be bound.
        ("B,S,256", None),
        ("B,S,260", "at most 256 channels"),
    ],
)
def test_a_block_stays_where_flash_attention_loses(shape, words):
    body = "k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"
    reasons = [
        each.reason for each in analyze(model_of(f"float[{shape}] x", body), **WEBGPU).unfused
    ]
    assert [words in each for each in reasons] == ([True] if words else [])


def test_of_an_open_batch_only_a_single_row_stays():
    body = "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) p = Softmax(s) z = MatMul(p, x)"
    model = model_of("float[B,2,1024,8] x", f"{body} y = Reshape(z, rows)", rows=[0, -1, 8])
    fused = fuse_sdpa(to_float16(model), **WEBGPU)
    routes = analyze(to_float16(model), **WEBGPU).fused[0].routes
    assert [each.operator for each in routes] == ["com.microsoft.MultiHeadAttention", "Softmax"]
    assert not analyze(fused, **WEBGPU).fused
    for batch in (1, 2):
        feed = {"x": np.random.default_rng(0).standard_normal((batch, 2, 1024, 8), np.float32) / 2}
        (want,), (got,) = session(model).run(None, feed), session(fused).run(None, as_half(feed))
        assert_close(want, got.astype(np.float32), 1e-2)


def as_half(feed):
    return {name: each.astype(np.float16) for name, each in feed.items()}


def test_the_target_attention_leaves_blocks_written_out():
    report = analyze(example("encoder"), target="attention", layers=True, **WEBGPU)
    assert report.rewrites and not report.fused
    assert all("no kernel on WebGPU" in each.reason for each in report.unfused)


def test_fixed_sizes_need_no_control_flow():
    model = support.with_static_sizes(rule("mask_padding"), {"B": 2, "S": 256, "T": 256})
    fused = fuse_sdpa(model, **WEBGPU)
    assert (count(fused, "If"), count(fused, "Loop"), count(fused, "Softmax")) == (0, 0, 0)


@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_a_bias_that_does_not_fit_is_served_in_parts(entry, monkeypatch):
    bound_to(300, monkeypatch)
    monkeypatch.setattr(parts, "operands_fit", lambda *_: None)
    fused = fuse_sdpa(entry.model, **WEBGPU)
    onnx.checker.check_model(fused, full_check=True)
    assert_same_outputs(entry.model, fused, feeds_for(entry.model)[2::3], entry.tolerance)


def test_without_guards_a_bias_that_does_not_fit_fails_the_run(monkeypatch):
    bound_to(2 * 7 * 9 * 4, monkeypatch)
    monkeypatch.setattr(parts, "operands_fit", lambda *_: None)
    model = rule("mask_padding")
    fused = fuse_sdpa(model, guards=False, **WEBGPU)
    assert (count(fused, "If"), count(fused, "Loop")) == (0, 0)
    fitting, larger = (support.feed_for(model, {"B": 2, "S": s, "T": 9}, "left") for s in (7, 8))
    assert_same_outputs(model, fused, [fitting])
    with pytest.raises(Exception, match="larger than the device is sure to bind"):
        support.session(fused).run(None, larger)


@pytest.mark.parametrize("longer", ["S", "T"])
def test_operands_that_do_not_fit_fail_the_run(longer, monkeypatch):
    model, sizes = rule("textbook"), {"B": 2, "S": 9, "T": 9}
    fitting, larger = (support.feed_for(model, each) for each in (sizes, sizes | {longer: 10}))
    bound_to(max(each.nbytes for each in fitting.values()), monkeypatch)
    fused = fuse_sdpa(model, **WEBGPU)
    assert_same_outputs(model, fused, [fitting])
    with pytest.raises(Exception, match="larger than the device is sure to bind"):
        support.session(fused).run(None, larger)
    (unfused,) = analyze(support.with_static_sizes(model, sizes | {longer: 10}), **WEBGPU).unfused
    assert "would be right only if" in unfused.reason


def test_too_many_keys_for_a_sum_in_16_bits_fail_the_run(monkeypatch):
    change_device(monkeypatch, most_narrow_keys=40)
    model, longer = rule("textbook"), {"B": 1, "S": 32, "T": 41}
    assert_same_outputs(model, fuse_sdpa(model, **WEBGPU), [support.feed_for(model, longer)])
    half = support.to_float16(model)
    fused = support.session(fuse_sdpa(half, **WEBGPU))
    for sizes in longer | {"T": 40}, longer | {"S": 31}:
        fused.run(None, support.feed_for(half, sizes))
    with pytest.raises(Exception, match="more keys than the device sums well"):
        fused.run(None, support.feed_for(half, longer))


@pytest.mark.parametrize("body", ["h = Relu(x)", "h = MatMul(x, small)"])
def test_a_norm_that_does_not_fit_fails_the_run_or_stays_written_out(body, monkeypatch):
    bound_to(3 * 64 * 4, monkeypatch)
    model = normed(body)
    fitting, larger = (support.feed_for(model, {"B": 1, "S": each}) for each in (3, 4))
    fused = fuse_sdpa(model, layers=True, **WEBGPU)
    assert_same_outputs(model, fused, [fitting])
    with pytest.raises(Exception, match="norm is larger than the device is sure to bind"):
        support.session(fused).run(None, larger)
    fixed = support.with_static_sizes(model, {"B": 1, "S": 4})
    assert count(fuse_sdpa(fixed, layers=True, **WEBGPU), "Sqrt") == 1


def types_of_attention(proto):
    model = ir.from_proto(proto)
    queries = (each.inputs[0] for each in model.graph if each.op_type.endswith("Attention"))
    return {analyses_of(model).main_facts.dtype(each).name for each in queries}


@pytest.mark.parametrize(("name", "types"), [("textbook", {"FLOAT"}), ("mask_padding", set())])
def test_so_many_fixed_keys_in_16_bits_are_widened_or_left(name, types, monkeypatch):
    change_device(monkeypatch, most_narrow_keys=40)
    model = support.with_static_sizes(rule(name), {"B": 1, "S": 41, "T": 41})
    assert types_of_attention(fuse_sdpa(support.to_float16(model), **WEBGPU)) == types


@pytest.mark.parametrize(("keys", "dtype"), [(40, "FLOAT16"), (41, "FLOAT")])
def test_a_conversion_leaves_so_many_fixed_keys_in_float32(keys, dtype, monkeypatch):
    change_device(monkeypatch, most_narrow_keys=40)
    model = support.with_static_sizes(example("encoder"), {"batch": 1, "length": keys})
    assert types_of_attention(fuse_sdpa(model, fast=True, **WEBGPU)) == {dtype}


def test_so_large_a_cache_is_refused_in_16_bits():
    model = example("decoder")
    assert analyze(model, layers=True, shared_cache=16385, **WEBGPU).all_fused
    with pytest.raises(FuseError, match="at most 16,384 tokens"):
        fuse_sdpa(model, fast=True, shared_cache=16385, **WEBGPU)


@pytest.mark.parametrize(
    ("body", "means"),
    [
        ("h = Relu(x)", 1),
        ("h = MatMul(x, small)", 0),
        ("p = MatMul(x, small) h = Add(p, level)", 1),
        ("p = MatMul(x, small) s = Sigmoid(p) g = Mul(s, p) h = Mul(g, gain)", 0),
        ("p = MatMul(x, small) s = Sigmoid(p) h = Mul(s, x)", 1),
        (f"p = MatMul(x, small) {layer_norm('p', 'n')} q = MatMul(n, small) h = Add(n, q)", 0),
    ],
    ids=["input", "layer", "level", "gated layer", "gated input", "earlier norm"],
)
def test_a_layer_norm_first_subtracts_the_mean_of_a_row_that_may_be_flat(body, means):
    model = normed(body)
    fused = fuse_sdpa(model, layers=True, **WEBGPU)
    assert (count(fused, "Sqrt"), count(fused, "ReduceMean")) == (0, means)
    assert count(fuse_sdpa(model, layers=True), "ReduceMean") == 0


def weight_types(model):
    return {each.name: each.data_type for each in model.graph.initializer if len(each.dims) == 2}


@pytest.mark.parametrize(("width", "is_converted"), [(1024, True), (1028, False)])
def test_a_long_sum_stays_wide_where_nothing_can_try_it(width, is_converted, without_the_provider):
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    types = weight_types(fuse_sdpa(layers(width), float16=True, **WEBGPU))
    assert types == {"up": half, "down": half if is_converted else single}
    assert set(weight_types(fuse_sdpa(layers(width), float16=True)).values()) == {half}


def test_the_rounding_of_sums_counts_where_nothing_can_try_it(without_the_provider, monkeypatch):
    quiet = analyze(layers(1024), float16=True).float16.largest_error
    assert analyze(layers(1024), float16=True, **WEBGPU).float16.largest_error > 5 * quiet
    monkeypatch.setattr(narrow_sums, "_ERROR_OF_A_TERM", 2)
    assert analyze(layers(1024), fast=True, **WEBGPU).float16 is None


def test_attention_that_stays_written_out_stays_wide(without_the_provider):
    model = model_of(
        "float[B,S,16] x",
        """q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(q) s = MatMul(q, k) p = Softmax(s)
        a = MatMul(p, q) y = MatMul(a, w)""",
        w=np.eye(16) / 2,
    )
    report = analyze(model, float16=True, target="attention", **WEBGPU)
    assert sum("long sums" in each.reason for each in report.float16.kept_in_float32) == 3
    assert not analyze(model, float16=True, **WEBGPU).float16.kept_in_float32
