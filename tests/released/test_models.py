"""Results keep their meaning in their structure, also those that earlier releases wrote."""

from pathlib import Path

import onnx
import pytest

from onnx_sdpa_fuse import fuse_sdpa, verify
from tests.support import example


def without_words(model):
    onnx.helper.strip_doc_string(model)
    del model.metadata_props[:]
    return model


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.onnx")), ids=lambda p: p.stem)
def test_a_result_of_an_earlier_release_verifies(path):
    original = example(path.stem.split("-")[1])
    assert verify(original, path).passed
    assert verify(original, without_words(onnx.load(path))).passed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("decoder", {"shared_cache": 64}),
        ("encoder", {"skip_padding": True}),
        ("encoder", {"skip_padding": True, "device": "cpu"}),
    ],
    ids=str,
)
def test_a_result_verifies_without_its_doc_strings(name, options):
    assert verify(example(name), without_words(fuse_sdpa(example(name), **options))).passed
