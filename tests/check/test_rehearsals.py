"""A model on which onnxruntime crashes never ends the process that calls this package."""

import os
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, FuseSdpaPass, api, benchmark, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running import rehearsals
from tests.support import MODELS, parse, with_weights

TEXT = """<ir_version: 9, opset_import: ["": 18]>
    g (float[B,S,32] x) => (float[S,B,32] y) <float[32,32] w> {{ {} y = MatMul(c, w) }}"""
SOUND = with_weights(parse(TEXT.format("c = Transpose <perm = [1,0,2]> (x)")))
CRASHING = with_weights(
    parse(
        TEXT.format(
            "h = Cast <to = 10> (x) t = Transpose <perm = [1,0,2]> (h) c = Cast <to = 1> (t)"
        )
    )
)


@pytest.fixture(scope="module")
def crashing(tmp_path_factory):
    onnx.save(CRASHING, path := tmp_path_factory.mktemp("crashing") / "model.onnx")
    program = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    if subprocess.run([sys.executable, "-c", program, path]).returncode == 0:
        pytest.skip("this onnxruntime survives it")
    return path


def test_the_checks_survive(crashing):
    assert "crashes" in verify(SOUND, crashing, device="cpu").problem
    with pytest.raises(FuseError, match="crashes"):
        benchmark(SOUND, crashing, device="cpu")


def test_no_result_is_returned_that_crashes(crashing, monkeypatch):
    def spoil(model, options):
        report, _ = run_stages(model, options)
        model.graph, model.metadata_props["spoiled"] = ir.load(crashing).graph, "yes"
        return report, True

    run_stages, model = api.run_stages, ir.from_proto(SOUND)
    before = ir.to_proto(model)
    monkeypatch.setattr(api, "run_stages", spoil)
    for fuse, given in (fuse_sdpa, SOUND), (fuse_sdpa, model), (FuseSdpaPass(), model):
        with pytest.raises(FuseError, match=r"the result does not load on the CPU: .* crashes"):
            fuse(given)
        assert ir.to_proto(model) == before


def test_a_worker_that_has_ended_is_replaced(monkeypatch):
    rehearsals._stop_all()
    monkeypatch.setattr(rehearsals, "_PROGRAM", rehearsals._PROGRAM.replace("Timer(10", "Timer(0"))
    assert rehearsals.load_error(MODELS / "encoder.onnx", HOST) is None
    assert rehearsals._idle[os.getpid()][0].wait() == 0
    assert "NO_SUCHFILE" in rehearsals.load_error(MODELS / "missing.onnx", HOST)
