"""Made-up inputs must be ones on which a sound model behaves."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running.sessions import Session
from onnx_sdpa_fuse.check.samples.dimensions import WantedSizes
from onnx_sdpa_fuse.check.samples.inputs import InputMaker
from onnx_sdpa_fuse.check.samples.trials import steady_the_noise
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from tests.passes.precision.models import WIDTH, between_layers, build
from tests.passes.precision.support import converted, kept
from tests.support import example, rule, with_static_sizes


def prepared(model, **given):
    content = model.SerializeToString()
    return Session(content, HOST), InputMaker(analyses_of(ir.from_proto(model)), {}, given)


@pytest.mark.parametrize("padding", ["unpadded", "left-padded"])
def test_a_past_is_what_the_model_wrote_for_a_prompt(padding):
    session, maker = prepared(example("decoder"))
    sample, _ = maker.accepted(session, WantedSizes(2, 3, past=6), padding)
    prompt, _ = maker.accepted(session, WantedSizes(2, 6), "unpadded")
    written = session.run(prompt.feed | {"attention_mask": sample.feed["attention_mask"][:, :6]})
    for name in ("0.key", "1.value"):
        past = sample.feed[f"past_key_values.{name}"]
        np.testing.assert_array_equal(past, written[f"present.{name}"])


def test_a_long_past_has_the_first_token_only_once():
    session, maker = prepared(example("decoder"))
    past = maker.accepted(session, WantedSizes(1, 1, past=99), "unpadded")[0].feed[
        "past_key_values.0.key"
    ]
    repeats = (past[0, 0, :, None] == past[0, 0]).all(axis=-1).sum(axis=-1)
    assert repeats[0] == 1 < repeats[1:].min()


@pytest.mark.parametrize(("length", "is_static"), [(64, False), (1100, False), (64, True)])
@pytest.mark.parametrize("name", ["fixed_cache", "fixed_cache_tensor_scatter"])
def test_positions_stay_within_a_fixed_cache_since_cuda_takes_any(name, length, is_static):
    model = with_static_sizes(rule(name), {"B": 2, "S": 7}) if is_static else rule(name)
    _, maker = prepared(model)
    sizing = next(maker.dimensions.sizings(WantedSizes(1, length, is_real=True)))
    assert maker.sample(sizing, "unpadded").feed["positions"].max() == 511


def test_given_tokens_get_a_mask_and_a_past_to_match():
    session, maker = prepared(example("decoder"), input_ids=np.ones((4, 9), np.int64))
    sample, _ = maker.accepted(session, WantedSizes(2, 3, past=6), "unpadded")
    assert sample.feed["attention_mask"].shape == (4, 15)


def test_the_cache_of_a_fused_node_is_found():
    model = fuse_sdpa(example("decoder"), device="cpu")
    assert any(
        "past=5, total=12" in each or "total=12, past=5" in each
        for each in verify(model, model).inputs
    )


@pytest.mark.parametrize(
    ("body", "k", "noise_scale"),
    [
        ("z = Mul(h, k)", 9.0, 1),
        ("a = Mul(h, k) z = Sin(a)", 20.0, 1 / 4),
        ("a = Mul(h, k) z = Sin(a)", 1e7, 1),  # Nothing helps, so the test stays sharp.
    ],
)
def test_noise_is_turned_down_only_where_that_steadies_a_decoder(body, k, noise_scale):
    model = between_layers(body, k=k, w_in=np.eye(WIDTH))
    for name, expected in (("x", 1), ("encoder_hidden_states", noise_scale)):
        model.graph.input[0].name = model.graph.node[0].input[0] = name
        session, maker = prepared(model)
        steady_the_noise(session, maker)
        assert maker.noise_scale == expected


@pytest.mark.parametrize("marker", [1, 5, 102, 127, 29_913, 29_999])
def test_a_value_that_only_one_marker_makes_large_stays_in_float32(marker):
    table = np.random.default_rng(0).standard_normal((30_000, 8))
    table[marker] *= 1000
    body = "e = Gather(table, input_ids) h = MatMul(e, w) y = MatMul(h, large)"
    weights = {"table": table, "w": (8, 8), "large": np.eye(8) * 100}
    _, report = converted(build("int64[B,S] input_ids", "float[B,S,8] y", body, **weights))
    assert "y" in kept(report)


def test_a_label_names_each_size_once_if_there_are_many():
    names = [f"x{at}" for at in range(20)]
    inputs = ", ".join(f"float[B,S{at},4] {name}" for at, name in enumerate(names))
    model = build(inputs, "float[B,?,4] y", f"y = Add({names[0]}, {names[0]})")
    assert verify(model, model).inputs[0] == "B=2, S0=11, S1=13"
