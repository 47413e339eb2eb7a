"""Each equivalent gives what its kernel gave on a GPU. `tools/record_kernels.py` records that."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.equivalents import EQUIVALENTS
from tests.support import assert_close, session, with_equivalents
from tools.record_kernels import CASES, RECORDINGS

FILES = sorted(RECORDINGS.glob("*.npz"))


def recording(path, case):
    """Return the recorded model, and the outputs of its kernel and of its equivalent."""
    with np.load(path) as arrays:
        model = onnx.load_from_string(arrays[f"{case}/model"].tobytes())
        feed = {"input0": arrays[f"{case}/input0"]}
        recorded = [arrays[f"{case}/{each.name}"] for each in model.graph.output]
    return model, recorded, session(with_equivalents(model)).run(None, feed)


def test_every_equivalent_has_a_recording():
    nodes = (recording(path, case)[0].graph.node[0] for path in FILES for case in CASES)
    recorded = {f"{node.domain}.{node.op_type}" for node in nodes}
    assert recorded == {*EQUIVALENTS, operators.GROUP_QUERY}


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"flat", "centring"}))
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_equivalent_gives_what_its_kernel_gave(path, case):
    _, recorded, computed = recording(path, case)
    for want, got in zip(recorded, computed, strict=True):
        assert np.isfinite(want).all()
        assert_close(want, got, 3e-3)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_on_flat_groups_the_equivalent_fails_wherever_the_kernel_did(path):
    _, (recorded,), (computed,) = recording(path, "flat")
    is_right = np.abs(recorded) < 1e-2
    assert is_right.any() and not is_right.all()
    assert np.isnan(computed[~is_right]).all()
    assert (computed[..., 0] == 0).all()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_centring_leaves_too_little_of_a_flat_group_to_cancel(path):
    _, (recorded,), (computed,) = recording(path, "centring")
    assert np.abs([recorded, computed]).max() < 0.1
