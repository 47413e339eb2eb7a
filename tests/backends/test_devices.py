"""The records of the devices, and the kernel tables behind them."""

import dataclasses
import pickle

import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa, operators
from onnx_sdpa_fuse.backends.devices.registry import DEVICES
from onnx_sdpa_fuse.backends.releases import FIRST_RELEASE
from onnx_sdpa_fuse.operators.table import OPERATORS
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.routes.targets.registry import TARGETS
from tests.support import count, example, needs_webgpu, rule
from tools import kernel_tables

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16


@pytest.mark.parametrize(
    "name",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.network),
        pytest.param("webgpu", marks=[needs_webgpu(), pytest.mark.webgpu]),
    ],
)
def test_a_kernel_table_is_current(name):
    stored = (kernel_tables.TABLES / f"{name}.txt").read_text()
    release = ".".join(ort.__version__.split(".")[:2])
    if not stored.partition("\n")[0].endswith(f" {release}."):
        pytest.skip(f"the table is of another release than {release}")
    assert stored == kernel_tables.GENERATORS[name](), f"run python -m tools.kernel_tables {name}"


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_a_provider_stays_the_same_in_another_process(device):
    assert pickle.loads(pickle.dumps(device.provider)) == device.provider


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_a_record_names_only_what_exists(device):
    assert device.provider.kernels.name in kernel_tables.GENERATORS
    assert all(each in TARGETS and device.provider.runs(each) for each in device.attention)
    assert {operator for operator, _ in (*device.faults, *device.slow)} <= OPERATORS.keys()
    assert device.lacks <= FIRST_RELEASE.keys()


def test_an_unknown_device_is_refused_with_the_known_ones():
    with pytest.raises(FuseError, match=r"'cuda-sm75'.*not 'tpu'"):
        analyze(example("encoder"), device="tpu")


@pytest.mark.parametrize(
    ("options", "question", "words"),
    [
        ({}, (operators.NHWC_CONV, FLOAT16), ""),
        ({"device": "cpu"}, (operators.NHWC_CONV,), "no kernel on the CPU"),
        ({"device": "cpu"}, ("LayerNormalization", BFLOAT16), ""),
        ({"device": "cpu"}, ("MatMul", BFLOAT16), "no bfloat16 kernel"),
        ({"device": "cpu"}, ("Erf", FLOAT16), ""),  # It casts around the float32 kernel.
        ({}, ("MaxPool", FLOAT, 21), ""),
        ({}, ("MaxPool", FLOAT, 22), "no kernel at the model's opset 22"),
        ({}, (operators.MULTI_HEAD, BFLOAT16), ""),
        ({"device": "cuda-sm75"}, (operators.MULTI_HEAD, BFLOAT16), "no bfloat16 arithmetic"),
        ({"runtime": "onnxruntime-1.20"}, (operators.GROUP_QUERY,), "1.20 does not run it"),
        ({"runtime": "standard"}, (operators.MULTI_HEAD,), "does not run it"),
    ],
    ids=str,
)
def test_one_question_says_why_an_operator_cannot_run(options, question, words):
    objection = Options(**options).backend.objection(*question)
    assert words in objection
    assert bool(objection) == bool(words)


def test_another_runtime_keeps_the_device():
    options = {"fast": True, "runtime": "standard"}
    assert analyze(example("encoder"), **options).float16
    assert not analyze(example("encoder"), device="cpu", **options).float16


def test_a_t4_gets_no_kernel_that_needs_flash_attention():
    model, options = rule("causal_embedder"), {"fast": True, "skip_padding": True}
    assert count(fuse_sdpa(model, **options), "PagedAttention")
    assert not count(fuse_sdpa(model, device="cuda-sm75", **options), "PagedAttention")


def test_a_t4_builds_no_plans_and_so_need_not_avoid_their_operators():
    def operator(device):
        return (
            analyze(example("vision"), float16=True, lengths="varying", device=device)
            .fused[0]
            .operator
        )

    assert operator("cuda") == operators.STANDARD_ATTENTION
    assert operator("cuda-sm75") in (operators.MULTI_HEAD, operators.PROJECTING_ATTENTION)


def test_a_new_device_costs_one_record(monkeypatch):
    plain = dataclasses.replace(
        DEVICES["cuda"], name="plain", attention=(operators.MULTI_HEAD,), fast_precision=None
    )
    monkeypatch.setitem(DEVICES, "plain", plain)
    report = analyze(example("encoder"), fast=True, device="plain")
    assert {each.operator for each in report.fused} == {operators.MULTI_HEAD}
    assert report.float16 is None
