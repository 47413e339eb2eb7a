"""Checks stay within memory on an original that copies its experts' weights for each token."""

import math
import re

import pytest

from onnx_sdpa_fuse import analyze, benchmark, fuse_sdpa, verify
from onnx_sdpa_fuse.check.samples import copies
from tests.passes.layers.experts import ON_THE_CPU, model_of

BYTES_FOR_A_TOKEN = 2 * 48 * 32 * 4


@pytest.mark.parametrize("most", [0, 20])
def test_inputs_have_no_more_tokens_than_fit(most, monkeypatch):
    monkeypatch.setattr(copies, "LARGEST_COPY", most * BYTES_FOR_A_TOKEN)
    fused = fuse_sdpa(model := model_of(), **ON_THE_CPU)
    found = verify(model, fused)
    labels = [*found.inputs, benchmark(model, fused).inputs]
    tokens = [math.prod(map(int, re.findall(r"=(\d+)", each))) for each in labels]
    assert found.passed
    assert most / 2 < max(tokens) <= max(most, 1)


def test_ranges_are_still_measured_on_long_inputs(monkeypatch):
    monkeypatch.setattr(copies, "LARGEST_COPY", 20 * BYTES_FOR_A_TOKEN)
    assert "B=1, S=512" in analyze(model_of(), fast=True).float16.inputs


def test_sizes_that_were_asked_for_stay(monkeypatch):
    monkeypatch.setattr(copies, "LARGEST_COPY", 0)
    assert verify(model_of(), model_of(), dims={"B": 2, "S": 9}).inputs == ("B=2, S=9",)
