"""These tests load each result themselves, so the function need not load it first."""

import pytest

from onnx_sdpa_fuse.check.running import loads


@pytest.fixture(autouse=True)
def _without_a_first_load(monkeypatch):
    monkeypatch.setattr(loads, "problem_in_memory", lambda *_: None)
