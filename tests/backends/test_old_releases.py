"""Each result runs, and is right, on the oldest onnxruntime that its report names."""

import os
import pickle
import subprocess
import sys
from collections import defaultdict

import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.rule_book import FORMS, SIZES, feeds_for
from tests.support import OPTION_SETS, ROOT, feed_for, session, to_float16

pytestmark = pytest.mark.network


def variants():
    for entry in FORMS:
        yield entry.name, entry.model, feeds_for(entry.model), entry.tolerance
        if entry.name not in ("fused_matmul", "einsum", "mask_two_kinds"):
            half = to_float16(entry.model)
            feeds = [feed_for(half, sizes, style) for sizes in SIZES for style in ("open", "right")]
            yield f"{entry.name} in float16", half, feeds, 2e-2
    textbook = next(entry for entry in FORMS if entry.name == "textbook")
    for field, numbers in {"opset": range(21, 29), "file format": range(10, 15)}.items():
        for number in numbers:
            model = textbook.model
            if field == "opset":
                model.opset_import[0].version = number
            else:
                model.ir_version = number
            yield f"{field} {number}", model, feeds_for(model), 1e-4


def cases_by_release():
    cases = defaultdict(dict)
    for name, model, feeds, tolerance in variants():
        reference = session(model, optimise=False)
        runs = [(feed, reference.run(None, feed)) for feed in feeds]
        for options in OPTION_SETS:
            if release := analyze(model, **options).oldest_onnxruntime:
                fused = fuse_sdpa(model, **options).SerializeToString()
                cases[release].setdefault(fused, (f"{name} {options}", fused, runs, tolerance))
    return {release: list(each.values()) for release, each in cases.items()}


def test_the_stated_release_runs_the_result(tmp_path):
    for release, cases in cases_by_release().items():
        folder = tmp_path / release
        install = ["pip", "install", "--no-deps", "--target", folder, f"onnxruntime=={release}.*"]
        subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
        (folder / "cases.pickle").write_bytes(pickle.dumps(cases))
        version, *failures = subprocess.check_output(
            [sys.executable, ROOT / "tests/backends/old_release.py", folder / "cases.pickle"],
            env=os.environ | {"PYTHONPATH": str(folder)},
            text=True,
        ).splitlines()
        assert version.startswith(f"{release}.")
        assert failures == []
