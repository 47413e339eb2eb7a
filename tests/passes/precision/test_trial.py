"""The trial judges the final graph as `verify` does, and a conversion that fails it shrinks."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, FuseSdpaPass, analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.check.calibration import ranges
from onnx_sdpa_fuse.check.judging.judge import Judge
from onnx_sdpa_fuse.check.running.sessions import RunError
from onnx_sdpa_fuse.graph.builder import Builder
from tests.passes.precision.models import WIDTH, between_layers, build
from tests.passes.precision.support import converted, error_in_true_float16, stored_types
from tests.support import example


def drowned(offset):
    """A layer's own bias drowns its result, and the next node takes the bias off again."""
    body = "h = Gemm(x, w, offset) z = Sub(h, offset) y = MatMul(z, w)"
    interface = f"float[B,{WIDTH}] x", f"float[B,{WIDTH}] y"
    return build(*interface, body, w=(WIDTH, WIDTH), offset=np.full(WIDTH, offset))


def test_a_good_cosine_is_no_pass():
    report = analyze(drowned(600.0), fast=True)
    assert report.float16 is None
    assert "cosine similarity of 0.9" in " ".join(str(report).split())
    assert set(stored_types(fuse_sdpa(drowned(600.0), fast=True)).values()) == {"float32"}


def test_a_refusal_leaves_the_model_as_it_was():
    model = ir.from_proto(drowned(600.0))
    with pytest.raises(FuseError, match="no safe conversion"):
        FuseSdpaPass(float16=True)(model)
    assert stored_types(ir.to_proto(model)) == stored_types(drowned(600.0))
    assert [node.op_type for node in model.graph] == ["Gemm", "Sub", "MatMul"]


def test_the_limit_is_that_of_verify():
    _, report = converted(drowned(150.0))
    assert 0.02 < report.float16.largest_error <= 0.04
    assert report.float16.kept_in_float32 == ()


def test_the_trial_and_verify_give_the_same_figure():
    model = ir.from_proto(copy.deepcopy(example("decoder")))
    result = FuseSdpaPass(fast=True, shared_cache=64)(model)
    found = verify(example("decoder"), result.model)
    assert result.report.float16.largest_error == pytest.approx(found.largest_error, rel=0.05)


def test_a_fault_of_a_later_pass_in_float16_is_seen(monkeypatch):
    node = Builder.node

    def with_wrong_scale(self, op_type, *inputs, **settings):
        wrong = {"scale": 2.0} if op_type.endswith("Attention") else {}
        return node(self, op_type, *inputs, **settings | wrong)

    monkeypatch.setattr(Builder, "node", with_wrong_scale)
    with pytest.raises(FuseError, match=r"no safe conversion .* differs"):
        fuse_sdpa(example("vision"), float16=True)


def test_fast_does_not_fall_back_on_a_result_that_fails_to_run_as_well(monkeypatch):
    def failing(*arguments):
        raise RunError("Non-zero status code returned while running Transpose node.")

    monkeypatch.setattr(Judge, "_compare", failing)
    with pytest.raises(FuseError, match="spoiled the result: the fused model does not run"):
        fuse_sdpa(example("encoder"), fast=True)


def test_ranges_are_measured_once_for_all_tries(monkeypatch):
    made, recorder = [], ranges.RangeRecorder
    monkeypatch.setattr(ranges, "RangeRecorder", lambda *e: made.append(1) or recorder(*e))
    report = analyze(between_layers("u = Add(h, k) z = Sub(u, k)", k=4000.0), float16=True)
    assert "A full conversion was off" in " ".join(report.notes)
    assert len(made) == 1


def front_end(octaves, floor="floored = Add(power, tiny)"):
    """A constant-Q transform: the same filters, on a signal that is halved again and again."""
    phases = np.outer(np.linspace(0.22, 0.42, 12) * np.pi, np.arange(64))
    window = np.hanning(64) / np.hanning(64).sum()
    low_pass = np.sinc((np.arange(33) - 16) / 2) / 2 * np.blackman(33)
    body = "x0 = Tanh(x)"
    for at in range(octaves):
        settings = f"<strides = [{64 >> at}], pads = [32, 31]>"
        body += f""" r{at} = Conv {settings} (x{at}, real)
            j{at} = Conv {settings} (x{at}, imaginary)
            x{at + 1} = Conv <strides = [2], pads = [16, 16]> (x{at}, low_pass)"""
    for part in "rj":
        body += f" {part} = Concat <axis = 1> ({', '.join(f'{part}{e}' for e in range(octaves))})"
    body += f""" rr = Mul(r, r) jj = Mul(j, j) power = Add(rr, jj) {floor}
        level = Log(floored) centred = Add(level, middle) y = Conv(centred, w)"""
    return build(
        "float[B,1,T] x",
        "float[B,8,?] y",
        body,
        real=(np.cos(phases) * window)[:, None],
        imaginary=(np.sin(phases) * window)[:, None],
        low_pass=low_pass[None, None],
        w=(8, 12 * octaves, 1),
        tiny=1e-10,
        middle=15.0,
    )


@pytest.mark.parametrize(
    "model",
    [front_end(6), front_end(2, "a = Sub(power, tiny) b = Relu(a) floored = Add(b, tiny)")],
    ids=["six octaves", "rectified"],
)
def test_a_front_end_of_any_size_stays_in_float32(model, tmp_path):
    half, _ = converted(model)
    assert [stored_types(half)[each] for each in ("real", "w")] == ["float32", "float16"]
    hiss = np.random.default_rng(0).standard_normal(8192) * 1e-5
    tone = (np.sin(np.arange(8192) * 0.8) / 2 + hiss).astype(np.float32)[None, None]
    assert error_in_true_float16(model, half, {"x": tone}, tmp_path) < 0.02


def test_a_network_before_a_logarithm_is_no_front_end():
    body = "h0 = Identity(h)"
    body += "".join(f" m{e} = MatMul(h{e}, w) h{e + 1} = Max(m{e}, low)" for e in range(6))
    body += " s = Mul(h6, h6) total = ReduceSum(s, last) l = Log(total) z = Add(h6, l)"
    half, _ = converted(between_layers(body, w=(WIDTH, WIDTH), low=-0.5, last=[-1]))
    assert stored_types(half)["w"] == "float16"


def test_a_tone_shows_a_spectrum_that_has_lost_its_quiet_bands():
    rounded = front_end(4)
    rounded.graph.node[0].output[0] = "exact"
    casts = [("exact", "half", onnx.TensorProto.FLOAT16), ("half", "x0", onnx.TensorProto.FLOAT)]
    for at, (source, result, to) in enumerate(casts, 1):
        rounded.graph.node.insert(at, onnx.helper.make_node("Cast", [source], [result], to=to))
    assert "a tone" in verify(front_end(4), rounded).problem
