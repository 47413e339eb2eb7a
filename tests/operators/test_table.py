"""The operator table, held against onnxruntime's own lists."""

import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.equivalents import EQUIVALENTS
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.operators.table import OPERATORS
from onnx_sdpa_fuse.options import Options

STATE = ort.capi.onnxruntime_pybind11_state


def qualified(domain, name):
    return f"{domain}.{name}" if domain else name


SCHEMAS = {qualified(each.domain, each.name): each for each in STATE.get_all_operator_schema()}


def test_every_record_is_of_a_real_operator():
    assert set(OPERATORS) <= set(SCHEMAS)


def test_an_operator_without_a_record_runs_nowhere():
    for options in (Options(), Options(device="cpu"), Options(runtime="standard")):
        assert not options.backend.objection("Add")
        assert options.backend.objection("nonsense")


def test_an_operator_without_a_record_cannot_be_emitted():
    with pytest.raises(AssertionError, match="LSTM"):
        Builder(18, str).op("LSTM")


def test_only_cuda_has_the_operators_with_an_equivalent():
    assert set(EQUIVALENTS) <= {name for name in OPERATORS if not HOST.runs(name)}
    assert not Options().backend.objection(operators.PACKED_MULTI_HEAD)
    assert Options(device="cpu").backend.objection(operators.PACKED_MULTI_HEAD)


@pytest.mark.parametrize("name", sorted(operators.ATTENTIONS - {operators.PROJECTING_ATTENTION}))
def test_pasts_stand_where_the_schema_has_them(name):
    inputs = [each.name for each in SCHEMAS[name].inputs]
    for role in ("past_key", "past_value"):
        assert OPERATORS[name].inputs.index(role) == inputs.index(role)
