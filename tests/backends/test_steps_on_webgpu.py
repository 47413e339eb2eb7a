"""The branches of a shared cache for `--device webgpu`, and steps that are captured there."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import HOST, WEBGPU
from onnx_sdpa_fuse.check.running import plugins
from tests.backends.webgpu import bound_to
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import POSITIONS, Loop
from tests.support import assert_close, count, needs_webgpu

CAPACITY = 48
ON_THE_PROVIDER = [needs_webgpu(), pytest.mark.webgpu]
PROVIDERS = [pytest.param(HOST, id="cpu"), pytest.param(WEBGPU, id="gpu", marks=ON_THE_PROVIDER)]


def shared(model, device="webgpu", **options):
    return fuse_sdpa(model, device=device, shared_cache=CAPACITY, **options)


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, 32, (batch, length))


def left_padded(batch, length):
    return (np.arange(length) >= 2 + np.arange(batch)[:, None]).astype(np.int64)


def with_fixed_sizes(model, feed):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True):
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, size)
    return options


def step_feed(model, ids, mask):
    feed = {
        "input_ids": ids,
        "attention_mask": np.pad(mask, ((0, 0), (0, CAPACITY - mask.shape[1]))),
        "position_ids": POSITIONS["counted"](mask)[:, -1:],
    }
    return {e.name: np.ascontiguousarray(feed[e.name]) for e in model.graph.input if e.name in feed}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("positions", POSITIONS)
def test_long_prompts_steps_and_later_turns_take_any_positions(provider, batch, positions):
    model = decoder_of(LLAMA)
    growing, fused = Loop(model, batch), Loop(shared(model), batch, CAPACITY, provider=provider)
    for start, stop in [(0, 35), (35, 36), (36, 40), (40, 41)]:
        ids, mask = tokens(batch, stop - start, stop), left_padded(batch, stop)
        want, got = (each.run(ids, mask, positions=positions) for each in (growing, fused))
        assert_close(want[mask[:, start:] != 0], got[mask[:, start:] != 0], 1e-4)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_token_of_padding_overwrites_no_real_one(provider):
    model, mask = decoder_of(LLAMA._replace(positions="past")), np.array([[1, 1, 1, 0, 1]])
    growing, fused = Loop(model, 1), Loop(shared(model), 1, CAPACITY, provider=provider)
    for start, stop in [(0, 3), (3, 4), (4, 5)]:
        want, got = (e.run(tokens(1, stop - start, stop), mask[:, :stop]) for e in (growing, fused))
    assert_close(want, got, 1e-4)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_step_after_a_token_that_was_never_fed_is_nan(provider):
    fused = Loop(shared(decoder_of(LLAMA)), 1, CAPACITY, provider=provider)
    assert np.isfinite(fused.run(tokens(1, 1), np.ones((1, 1), int))).all()
    assert np.isnan(fused.run(tokens(1, 1), np.ones((1, 3), int))).all()


def test_a_single_token_fails_under_a_mask_wider_than_the_cache():
    fused = Loop(shared(decoder_of(LLAMA)), 1, CAPACITY)
    with pytest.raises(RuntimeError, match="wider than the shared cache"):
        fused.run(tokens(1, 1), np.ones((1, CAPACITY + 1), int))


def test_a_bias_that_may_not_be_bound_fails_the_run(monkeypatch):
    bound_to(40 * 64 * 4, monkeypatch)
    fused = Loop(shared(decoder_of(LLAMA._replace(window=5))), 1, CAPACITY)
    assert np.isfinite(fused.run(tokens(1, 40), np.ones((1, 40), int))).all()
    with pytest.raises(RuntimeError, match="larger than the device is sure to bind"):
        fused.run(tokens(1, 41), np.ones((1, 41), int))


@pytest.mark.parametrize(("window", "words"), [(5, "captures none"), (CAPACITY, "To capture")])
def test_the_report_says_whether_steps_can_be_captured(window, words):
    report = analyze(decoder_of(LLAMA._replace(window=window)), device="webgpu", shared_cache=48)
    assert any(words in each for each in report.notes)


def test_a_soft_cap_is_refused():
    with pytest.raises(FuseError, match="soft cap"):
        analyze(decoder_of(LLAMA._replace(has_cap=True)), device="webgpu", shared_cache=CAPACITY)


def test_without_guards_there_is_no_branch():
    assert count(shared(decoder_of(LLAMA), guards=False), "If") == 0


@pytest.mark.parametrize("device", ["webgpu", "cpu"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_step_loads_with_its_sizes_fixed(batch, device):
    fused = shared(decoder_of(LLAMA), device)
    feed = step_feed(fused, tokens(batch, 1), np.ones((batch, 1), int))
    feed |= Loop(fused, batch, CAPACITY).caches
    session = ort.InferenceSession(fused.SerializeToString(), with_fixed_sizes(fused, feed))
    assert np.isfinite(session.run(None, feed)[0]).all()


@needs_webgpu()
@pytest.mark.webgpu
@pytest.mark.parametrize(
    ("design", "batch", "options"),
    [
        (LLAMA, 1, {"fast": True}),
        (LLAMA, 2, {}),
        (LLAMA._replace(positions="past"), 1, {}),
    ],
    ids=["one row", "a batch", "no positions"],
)
def test_captured_steps_follow_their_inputs(design, batch, options):
    model = decoder_of(design)
    fused = shared(model, **options)
    growing, prompted = Loop(model, batch), Loop(fused, batch, CAPACITY, provider=WEBGPU)
    for loop in (growing, prompted):
        loop.run(tokens(batch, 6), left_padded(batch, 6))
    feed = step_feed(fused, tokens(batch, 1), left_padded(batch, 7)) | prompted.caches
    step = captured(fused, feed)
    for total in range(7, 12):
        ids, mask = tokens(batch, 1, total), left_padded(batch, total)
        got = step(step_feed(fused, ids, mask))
        assert_close(growing.run(ids, mask), got.astype(np.float32), 2e-2 if options else 1e-4)


def captured(model, feed):
    options = with_fixed_sizes(model, feed)
    settings = {"enableGraphCapture": "1", "maxStorageBufferBindingSize": str(2**27)}
    options.add_provider_for_devices([plugins.device_of(WEBGPU, ort)], settings)
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    binding, (logits, *presents) = session.io_binding(), model.graph.output
    values = {name: ort.OrtValue.ortvalue_from_numpy(e, "webgpu", 0) for name, e in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for past, present in zip((name for name in feed if "past" in name), presents, strict=True):
        binding.bind_ortvalue_output(present.name, values[past])
    dtype = onnx.helper.tensor_dtype_to_np_dtype(logits.type.tensor_type.elem_type)
    result = np.zeros((len(feed["input_ids"]), 1, 32), dtype)
    output = ort.OrtValue.ortvalue_from_numpy(result, "webgpu", 0)
    binding.bind_ortvalue_output(logits.name, output)

    def step(inputs):
        for name, array in inputs.items():
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [values[name]])
        session.run_with_iobinding(binding)
        return output.numpy()

    return step
