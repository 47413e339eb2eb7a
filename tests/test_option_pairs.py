"""Every pair of options gives a right model, or is refused at once with its reason."""

import itertools

import pytest

from onnx_sdpa_fuse import FuseError, FuseSdpaPass, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.registry import DEVICES
from tests.support import example

OPTIONS = [
    *((name, True) for name in ("fast", "float16", "layers", "skip_padding", "strict_scale")),
    *(("runtime", each) for each in ("onnxruntime-1.18", "standard")),
    *(("target", each) for each in ("attention", "mha", "gqa")),
    ("shared_cache", 64),
    *(("device", each) for each in DEVICES if each != "cuda"),
    ("lengths", "steady"),
    ("guards", False),
]
PAIRS = [dict(pair) for pair in itertools.combinations(OPTIONS, 2) if pair[0][0] != pair[1][0]]
REFUSED = [
    *({"shared_cache": 64, "runtime": each} for each in ("onnxruntime-1.18", "standard")),
    *({"shared_cache": 64, "target": each} for each in ("attention", "mha")),
    *({"runtime": "onnxruntime-1.18", "target": each} for each in ("attention", "gqa")),
    *({"runtime": "standard", "target": each} for each in ("mha", "gqa")),
    {"shared_cache": 64, "skip_padding": True},
    *({"runtime": each, "device": "webgpu"} for each in ("onnxruntime-1.18", "standard")),
]


@pytest.mark.parametrize("options", REFUSED, ids=str)
def test_a_pair_that_cannot_combine_is_refused_by_name(options):
    with pytest.raises(FuseError, match="|".join(options)):
        FuseSdpaPass(**options)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [each for each in PAIRS if each not in REFUSED], ids=str)
@pytest.mark.parametrize("name", ["encoder", "decoder", "vision"])
def test_any_other_pair_gives_a_right_model(name, options):
    model = example(name)
    verification = verify(model, fuse_sdpa(model, **options))
    assert verification.passed, verification.problem


@pytest.mark.parametrize("option", OPTIONS, ids=str)
@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_each_option_alone_gives_a_right_model(name, option):
    verification = verify(example(name), fuse_sdpa(example(name), **dict([option])))
    assert verification.passed, verification.problem
