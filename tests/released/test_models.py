"""Results keep their meaning in their structure, also those that earlier releases wrote.

Each stored file is named for the release that made it, and for its original in `models/`.
"""

import copy
import json
from pathlib import Path

import onnx
import pytest

from onnx_sdpa_fuse import fuse_sdpa, verify
from tests.support import example, nodes, rule

STORED = sorted(Path(__file__).parent.glob("*.onnx"))


def without_words(model):
    """Return a copy as another tool may leave it: renamed, with no doc strings or metadata."""
    bare = copy.deepcopy(model)
    onnx.helper.strip_doc_string(bare)
    del bare.metadata_props[:]
    for number, node in enumerate(nodes(bare.graph)):
        node.name = f"n{number}"
        del node.metadata_props[:]
        for each in node.attribute:
            if each.HasField("g"):
                each.g.name = f"{node.name}_{each.name}"
    return bare


def assert_is_final(original, result, options):
    bare = without_words(result)
    assert verify(original, bare).passed
    assert fuse_sdpa(bare, **options) == bare
    assert fuse_sdpa(result, **options) == result


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_result_of_an_earlier_release_verifies_and_stays(path):
    original, result = example(path.stem.split("-")[1]), onnx.load(path)
    stamp = {each.key: each.value for each in result.metadata_props}
    assert_is_final(original, result, json.loads(stamp.get("onnx_sdpa_fuse.options", "{}")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("decoder", {"shared_cache": 64}),
        ("decoder", {"fast": True, "device": "cpu"}),
        ("decoder", {"layers": True, "runtime": "standard"}),
        ("encoder", {}),
        ("encoder", {"skip_padding": True}),
        ("encoder", {"skip_padding": True, "layers": True, "device": "cpu"}),
    ],
    ids=str,
)
def test_so_does_one_of_this_release(name, options):
    assert_is_final(example(name), fuse_sdpa(example(name), **options), options)


@pytest.mark.parametrize(
    ("name", "options"),
    [("convolutions", {"fast": True}), ("sinks", {}), ("modulation", {"layers": True})],
)
def test_so_does_one_without_a_guard_to_tell_it_by(name, options):
    assert_is_final(rule(name), fuse_sdpa(rule(name), **options), options)
