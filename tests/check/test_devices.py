"""The checks run on the device that was asked for, and say so if they cannot."""

import json
import sys

import onnx
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import analyze, benchmark, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import CUDA, HOST
from onnx_sdpa_fuse.check.running.sessions import provider_problem
from onnx_sdpa_fuse.cli import main
from tests.passes.precision.models import between_layers
from tests.support import example

MODEL = between_layers("z = Relu(h)")


@pytest.fixture
def machine(monkeypatch):
    """Sets which providers onnxruntime has. Returns the list of those that have run a model."""
    ran = []

    class Recording(ort.InferenceSession):
        def __init__(self, source, options, providers, **settings):
            self.asked = providers[0][0]
            super().__init__(source, options, [HOST.name], **settings)

        def get_providers(self):
            return [self.asked]

        def run(self, *arguments):
            ran.append(self.asked)
            return super().run(*arguments)

        def run_with_iobinding(self, *arguments):
            ran.append(self.asked)
            return super().run_with_iobinding(*arguments)

    def having(*providers):
        monkeypatch.setattr(ort, "get_available_providers", lambda: [e.name for e in providers])
        return ran

    monkeypatch.setattr(ort, "InferenceSession", Recording)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    for field, value in {"memory": HOST.memory, "used_mib": None, "telltale": None}.items():
        monkeypatch.setitem(vars(CUDA), field, value)
    # It profiles in a process of its own, which sees the real machine.
    monkeypatch.setattr(sys.modules[benchmark.__module__], "operator_times", lambda *_: ())
    provider_problem.cache_clear()
    yield having
    provider_problem.cache_clear()


CHECKS = {
    "verify": lambda device: verify(MODEL, MODEL, device=device),
    "benchmark": lambda device: benchmark(MODEL, MODEL, dims={"B": 1, "S": 2}, device=device),
    "trial": lambda device: analyze(MODEL, float16=True, device=device).float16,
    "standard": lambda device: (
        analyze(MODEL, float16=True, runtime="standard", device=device).float16
    ),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("present", "device", "used"),
    [((CUDA, HOST), "cuda", CUDA), ((CUDA, HOST), "cpu", HOST), ((HOST,), "cuda-sm75", HOST)],
    ids=["present", "not asked for", "absent"],
)
def test_every_run_is_on_the_device_if_it_is_there(check, present, device, used, machine):
    ran = machine(*present)
    assert CHECKS[check](device).provider == used.name
    assert set(ran) == {used.name}


@pytest.mark.parametrize(("device", "used"), [("cuda", CUDA), ("cpu", HOST)])
def test_by_default_a_result_is_checked_where_it_was_made_for(device, used, machine):
    machine(CUDA, HOST)
    fused = fuse_sdpa(example("vision"), device=device)
    assert verify(example("vision"), fused).provider == used.name


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("present", [(HOST,), (CUDA, HOST)], ids=["absent", "present"])
def test_the_command_says_where_it_ran(is_folder, present, machine, tmp_path, capsys):
    machine(*present)
    (folder := tmp_path / "in").mkdir()
    onnx.save(MODEL, folder / "model.onnx")
    source, report = folder if is_folder else folder / "model.onnx", tmp_path / "report.json"
    assert main([str(source), "--float16", "--verify", "--report", str(report)]) == 0
    text, is_absent = " ".join(capsys.readouterr().out.split()), CUDA not in present
    assert ("Float16 was tried on the CPU" in text) == is_absent
    assert ("checks ran on the CPU" in text or "Verified on the CPU" in text) == is_absent
    found = json.loads(report.read_text())
    found = found["models"]["model.onnx"] if is_folder else found
    assert found["float16"]["provider"] == found["verification"]["provider"] == present[0].name


@pytest.mark.parametrize(("device", "converts"), [("cpu", False), ("cuda", True)])
def test_the_standard_runtime_converts_only_for_a_device_that_gains(device, converts):
    fused = fuse_sdpa(MODEL, runtime="standard", fast=True, device=device)
    types = {each.data_type for each in fused.graph.initializer}
    assert (onnx.TensorProto.FLOAT16 in types) == converts
