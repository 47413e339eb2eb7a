"""Results for `--device webgpu`, run on its provider. docs/webgpu.md says how to set that up."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, benchmark, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import WEBGPU
from onnx_sdpa_fuse.check.running import loads
from onnx_sdpa_fuse.check.running.fallbacks import heavy_on_the_host
from onnx_sdpa_fuse.check.running.sessions import Session
from onnx_sdpa_fuse.routes import parts
from tests import support
from tests.backends.webgpu import bound_to, layers, model_of, normed
from tests.rule_book import FORMS, FUSED, REWRITTEN
from tests.support import MODELS, assert_close, count, example, feed_for, needs_webgpu, rule
from tests.test_quantised import dense_weights, quantised

pytestmark = [needs_webgpu(), pytest.mark.webgpu]
# For each of the two flash kernels, and for a step.
SIZES = [
    {"B": 2, "S": 37, "T": 41, "P": 0, "M": 1, "N": 37},
    {"B": 3, "S": 3, "T": 3, "P": 5, "M": 3, "N": 1},
    {"B": 1, "S": 35, "T": 40, "P": 6, "M": 2, "N": 35},
    {"B": 2, "S": 1, "T": 6, "P": 11, "M": 2, "N": 4},
]


@pytest.fixture(autouse=True)
def _without_a_first_load(monkeypatch):
    monkeypatch.setattr(loads, "problem_in_memory", lambda *_: None)


def for_webgpu(model, **options):
    return fuse_sdpa(model, device="webgpu", **options)


def started(model, profile=None):
    """A device with the guaranteed limit. It is kept, or each session would compile anew."""
    settings = {"maxStorageBufferBindingSize": 2**27, "preserveDevice": 1}
    return Session(model.SerializeToString(), WEBGPU, settings=settings, profile=profile)


def assert_right(original, fused, feeds, tolerance=1e-4):
    reference, candidate = support.session(original, optimise=False), started(fused)
    for feed in feeds:
        for want, got in zip(reference.run(None, feed), candidate.run(feed).values(), strict=True):
            assert_close(want, got.astype(want.dtype), tolerance)


def feeds_for(model, styles=("open", "left", "holes")):
    return [feed_for(model, sizes, style) for sizes in SIZES for style in styles]


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(e, marks=[pytest.mark.sweep] if e.replacements else [])
        for e in FUSED + REWRITTEN
    ],
    ids=str,
)
def test_the_rule_book(entry):
    model = entry.model
    if (fused := for_webgpu(model, **entry.options)) != model:
        assert_right(model, fused, feeds_for(model), entry.tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_attention_in_float16_and_without_guards(entry):
    fused = for_webgpu(support.to_float16(entry.model), guards=False)
    assert_right(entry.model, fused, feeds_for(entry.model, ["open"]), 2e-2)


MASKS = {
    "spread in int64": "e = Expand(m, square) f = Cast<to=1>(e) h = Sub(one, f) b = Mul(h, low)",
    "compared in int64": """r = Range(zero, S, step) i = Unsqueeze(r, last) c = LessOrEqual(r, i)
        f = Cast<to=9>(m) keep = Or(c, f) b = Where(keep, one, low)""",
}


def masked(mask):
    return model_of(
        "float[B,L,4] x, int64[B,L] mask",
        f"""shape = Shape(x) S = Gather(shape, step) square = Gather(shape, picks)
        m = Unsqueeze(mask, last) {mask} k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k)
        t = Add(s, b) p = Softmax(t) y = MatMul(p, x)""",
        **{"one": 1.0, "low": -1e9, "zero": 0, "step": 1, "last": [1], "picks": [0, 1, 1]},
    )


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_the_host_sees_only_a_few_numbers_for_each_token(mask, tmp_path):
    model = masked(mask)
    feed, fused = feed_for(model, {"B": 2, "L": 40}, "left"), for_webgpu(model)

    def heavy(source):
        session = started(source, tmp_path / "profile")
        session.run(feed)
        return heavy_on_the_host(session.profile(), WEBGPU, [feed])

    assert heavy(model) and not heavy(fused)
    assert_right(model, fused, [feed])


@pytest.mark.sweep
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_bias_above_the_limit_of_a_binding(mask):
    """The bias has twice that size."""
    model = masked(mask)
    assert_right(model, for_webgpu(model), [feed_for(model, {"B": 1, "L": 8192}, "left")])


@pytest.mark.parametrize("name", ["mask_padding", "growing_cache", "sinks"])
def test_a_few_queries_at_a_time(name, monkeypatch):
    bound_to(2 * 33 * 80 * 4, monkeypatch)
    monkeypatch.setattr(parts, "operands_fit", lambda *_: None)
    model = rule(name)
    feed = feed_for(model, {"B": 2, "S": 70, "T": 74, "P": 4}, "left")
    assert_right(model, for_webgpu(model), [feed])


@pytest.mark.parametrize("options", [{}, {"shared_cache": 8, "fast": True}], ids=str)
def test_a_step_sends_two_tensors_and_never_waits_for_the_device(options, tmp_path):
    model = for_webgpu(example("decoder"), **{"layers": True, **options})
    session, feed = started(model, tmp_path / "profile"), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [each.dim_value or 1 for each in tensor.shape.dim]
        shape[-1] += value.name == "attention_mask"
        feed[value.name] = np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    session.run(feed)
    ran = [details["op_name"] for _, _, details in session.profile()]
    assert "GroupQueryAttention" in ran and "MemcpyToHost" not in ran
    assert ran.count("MemcpyFromHost") == 2


def test_in_float16_a_query_that_sees_no_key_gets_the_mean_of_the_values():
    scale_first = (
        ("Add(mask, product)", "Mul(product, scale)"),
        ("Mul(masked, scale)", "Add(masked, mask)"),
    )
    model = rule("mask_added", *scale_first)
    feeds = [feed_for(model, sizes, "holes") for sizes in SIZES[:2]]
    assert_right(model, for_webgpu(model, float16=True), feeds, 1e-2)


def test_so_does_a_row_of_an_encoder_that_is_all_padding():
    model = rule("mask_padding")
    feeds = [feed_for(model, sizes, style) for sizes in SIZES[:2] for style in ("holes", "right")]
    assert_right(model, for_webgpu(model, float16=True), feeds, 1e-2)


@pytest.mark.parametrize("style", ["right", "left"])
def test_other_padded_batches_take_no_loop_and_never_wait_for_the_device(style, tmp_path):
    model = example("encoder")
    session = started(for_webgpu(model, fast=True), tmp_path / "profile")
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])[:, :: 1 if style == "right" else -1]
    session.run({each.name: mask.copy() for each in model.graph.input})
    ran = {details["op_name"] for _, _, details in session.profile()}
    assert "MultiHeadAttention" in ran and ran.isdisjoint({"Loop", "MemcpyToHost"})


@pytest.mark.parametrize("source", ["Identity(x)", "Add(x, layer)"])
def test_a_layer_norm_of_a_row_far_from_zero(source):
    model = normed(f"layer = MatMul(x, small) h = {source}")
    rows = np.random.default_rng(0).standard_normal((1, 4, 64), np.float32) + 1000
    assert_right(model, for_webgpu(model, layers=True), [{"x": rows}], 1e-3)


def test_masks_that_are_spread_in_different_ways_are_each_joined_rightly():
    """The provider takes the shader of the first And for the others."""
    model = model_of(
        "float[B,S,1] rows, float[B,1,T] columns, float[B,S,T] pairs",
        """r = Less(rows, zero) c = Less(columns, zero) p = Less(pairs, zero)
        rc = And(r, c) cp = And(c, p) pr = And(p, r)
        f = Cast<to=1>(rc) g = Cast<to=1>(cp) h = Cast<to=1>(pr) y = Concat<axis=1>(f, g, h)""",
        zero=0.0,
    )
    assert_right(model, for_webgpu(model), [feed_for(model, {"B": 2, "S": 3, "T": 8})])
    found = verify(model, for_webgpu(model), device="webgpu", dims={"B": 2, "S": 3, "T": 8})
    assert found.problem is None


def test_a_softmax_over_several_axes_runs():
    model = model_of("float[B,S,6] x", "y = Softmax(x)", opset=11)
    assert_right(model, for_webgpu(model), [feed_for(model, {"B": 2, "S": 3})])


def test_a_row_of_zeros_stays_finite_in_a_float16_norm():
    model = model_of(
        "float[B,S,16] x",
        "h = MatMul(x, w) n = LayerNormalization<epsilon=1e-12>(h, gain) y = MatMul(n, w)",
        w=np.eye(16),
        gain=np.ones(16),
    )
    feed = feed_for(model, {"B": 1, "S": 3})
    feed["x"][0, 0], feed["x"][0, 1] = 0, feed["x"][0, 1] / 1000
    assert_right(model, for_webgpu(model, float16=True), [feed], 1e-2)


@pytest.mark.parametrize(("sign", "is_kept"), [(np.positive, False), (np.abs, True)])
def test_the_trial_decides_on_a_long_sum(sign, is_kept):
    conversion = analyze(layers(4096, sign), float16=True, device="webgpu").float16
    assert conversion.provider == WEBGPU.name
    assert any("long sums" in each.reason for each in conversion.kept_in_float32) == is_kept


@pytest.mark.parametrize("name", ["encoder", "decoder", "vision"])
def test_an_example_is_verified_there(name):
    found = verify(example(name), for_webgpu(example(name), fast=True))
    assert (found.problem, found.provider) == (None, WEBGPU.name)


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_a_model_in_4_bits_and_float16_keeps_its_weights(name):
    model = quantised(name, "4 bits")
    fused = for_webgpu(model, fast=True)
    assert count(fused, "Softmax") == 0 and count(fused, "MatMulNBits")
    assert dense_weights(fused) == dense_weights(model)
    assert any(each.data_type == onnx.TensorProto.FLOAT16 for each in fused.graph.initializer)


def test_padding_is_skipped_around_attention():
    fused = for_webgpu(example("encoder"), skip_padding=True)
    assert count(fused, "NonZero") or count(fused, "Compress")
    assert verify(example("encoder"), fused).problem is None


def test_the_checks_name_attention_that_runs_on_the_cpu():
    model = rule("textbook")
    for_cuda, own = fuse_sdpa(model, target="attention"), for_webgpu(model)
    assert any("Attention" in each for each in verify(model, for_cuda, device="webgpu").on_cpu)
    assert any("Attention" in each for each in benchmark(model, for_cuda, device="webgpu").on_cpu)
    assert verify(model, own).on_cpu == benchmark(model, own).on_cpu == ()


@pytest.mark.skipif("FAULTY_VULKAN_DRIVER" not in os.environ, reason="needs a faulty driver")
def test_a_faulty_driver_is_named_with_a_way_around_it(tmp_path):
    def run(*flags):
        settings = os.environ | {"VK_DRIVER_FILES": os.environ["FAULTY_VULKAN_DRIVER"]}
        settings.pop("LP_NATIVE_VECTOR_WIDTH", None)
        files = [MODELS / "encoder.onnx", tmp_path / "fused.onnx"]
        command = [sys.executable, "-m", "onnx_sdpa_fuse", *files, "--device", "webgpu", *flags]
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    for flags in ([], ["--dim", "length=8"]):
        status, text = run("--verify", *flags)
        assert status == 1 and "flash attention kernel" in text and "--target attention" in text
    assert run("--verify", "--layers", "--target", "attention")[0] == 0
