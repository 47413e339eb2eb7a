import pytest

from onnx_sdpa_fuse.backends import kernels


@pytest.fixture
def replaying(monkeypatch):
    """A small cache gets the form that `fast` gives a large one on CUDA."""
    monkeypatch.setattr(kernels, "LARGEST_COUNTED_CACHE", 0)
