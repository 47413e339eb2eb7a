"""The operator table, held against onnxruntime's own lists."""

import onnx
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.backend import backend_for
from onnx_sdpa_fuse.check.equivalents import EQUIVALENTS
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.operators.table import OPERATORS
from onnx_sdpa_fuse.options import Options

STATE = ort.capi.onnxruntime_pybind11_state


def qualified(domain, name):
    return f"{domain}.{name}" if domain else name


SCHEMAS = {qualified(each.domain, each.name): each for each in STATE.get_all_operator_schema()}
CPU_KERNELS = {
    qualified(each.domain, each.op_name)
    for each in STATE.get_all_opkernel_def()
    if each.provider == "CPUExecutionProvider"
}


def test_every_record_is_of_a_real_operator():
    assert set(OPERATORS) <= set(SCHEMAS)


def test_an_operator_without_a_record_runs_nowhere():
    for options in (Options(), Options(device="cpu"), Options(runtime="standard")):
        assert backend_for(options).has("Add")
        assert not backend_for(options).has("nonsense")


def test_an_operator_without_a_record_cannot_be_emitted():
    with pytest.raises(AssertionError, match="LSTM"):
        Builder(18, str).op("LSTM")


def test_a_record_says_truly_whether_the_cpu_has_a_kernel():
    for name, record in OPERATORS.items():
        if not onnx.defs.has(name):  # onnxruntime expands standard functions that it lacks.
            assert bool(record.cpu) == (name in CPU_KERNELS), name


def test_only_cuda_has_the_operators_with_an_equivalent():
    assert set(EQUIVALENTS) <= {name for name, record in OPERATORS.items() if not record.cpu}
    assert backend_for(Options()).has(operators.PACKED_MULTI_HEAD)
    assert not backend_for(Options(device="cpu")).has(operators.PACKED_MULTI_HEAD)


@pytest.mark.parametrize("name", sorted(operators.ATTENTIONS - {operators.PROJECTING_ATTENTION}))
def test_pasts_stand_where_the_schema_has_them(name):
    inputs = [each.name for each in SCHEMAS[name].inputs]
    for role in ("past_key", "past_value"):
        assert OPERATORS[name].inputs.index(role) == inputs.index(role)
