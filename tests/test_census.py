"""The census's list of models, its count of bytes, and one whole row."""

import json

import onnx_ir as ir
import pytest

from benchmarks.census.__main__ import main
from benchmarks.census.table import architectures
from benchmarks.census.traffic import traffic_of
from tests.support import ROOT, parse


def test_the_committed_results_have_every_model():
    rows = json.loads((ROOT / "benchmarks/results/census.json").read_text())
    assert rows.keys() == {each.name for each in architectures()}


def test_a_held_out_model_is_not_taken_by_accident(tmp_path, capsys):
    name = next(each.name for each in architectures() if each.is_held_out)
    with pytest.raises(SystemExit):
        main([str(tmp_path), name])
    assert "held out" in capsys.readouterr().err


def test_bytes_are_counted_at_the_real_sizes_without_weights_and_reshapes():
    model = parse(
        """<ir_version: 9, opset_import: ["": 18]> g (float[B,4] x) => (float[?] y)
        <float[4] bias = {1, 2, 3, 4}, int64[1] flat = {-1}>
        { a = Add(x, bias) b = Mul(a, x) y = Reshape(b, flat) }"""
    )
    tensor = 10 * 4 * 4
    counted = traffic_of(ir.from_proto(model), {"B": 10})
    assert counted == ({"Mul": 3 * tensor, "Add": 2 * tensor}, 0, 0)


@pytest.mark.torch
def test_one_model_is_exported_fused_and_verified(tmp_path, capsys):
    main([str(tmp_path), "bert"])
    assert "1 of 1 models are exported, and 1 verify. 2 of 2" in capsys.readouterr().out
