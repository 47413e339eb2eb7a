"""Run the rule book's forms for `--fast`. Without CUDA, equivalents run for its operators."""

import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from tests import support
from tests.rule_book import SIZES, entries_of
from tests.support import assert_close, count, feed_for, rule, runnable, session, with_equivalents

(ENTRIES,) = entries_of("fast", "rewritten")
FORMS = [entry for entry in ENTRIES if not entry.replacements]


def assert_agree(reference, candidate, model, tolerance):
    for sizes in SIZES:
        feed = feed_for(model, sizes)
        assert_close(reference.run(None, feed)[0], candidate.run(None, feed)[0], tolerance)


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_rewrite_is_made_and_keeps_the_outputs(entry):
    model = entry.model
    fused = fuse_sdpa(model, fast=True)
    assert {each.kind for each in analyze(model, fast=True).rewrites} == entry.kinds
    assert {name: count(fused, name) for name in entry.counts} == entry.counts
    assert fuse_sdpa(fused, fast=True) == fused
    assert_agree(session(model), session(runnable(fused), support.PROVIDER), model, 1e-2)


@pytest.mark.skipif(support.PROVIDER != CUDA, reason="needs onnxruntime with CUDA")
@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_equivalents_agree_with_the_kernels(entry):
    fused = fuse_sdpa(entry.model, fast=True)
    assert_agree(session(with_equivalents(fused)), session(fused, CUDA), entry.model, 5e-3)


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_onnxruntime_infers_the_right_shapes_even_where_it_lacks_the_kernel(entry):
    model = support.with_static_sizes(entry.model, SIZES[0])
    try:
        session(fuse_sdpa(model, fast=True))
    except Exception as error:
        assert "NOT_IMPLEMENTED" in str(error)


@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_the_result_verifies_and_says_that_it_needs_cuda(entry):
    assert verify(entry.model, fuse_sdpa(entry.model, fast=True)).passed
    report = analyze(entry.model, fast=True)
    assert ("--device cpu" in str(report)) == (entry.name not in ("norm_biases", "concatenation"))


@pytest.mark.parametrize(
    "options",
    [
        {"float16": True, "layers": True},
        {"fast": True, "device": "cpu"},
        {"fast": True, "runtime": "standard"},
        {"fast": True, "runtime": "onnxruntime-1.28"},
    ],
    ids=str,
)
def test_operators_of_cuda_alone_need_the_flag_the_device_and_the_release(options):
    assert analyze(rule("group_norm"), **options).cuda_operators == ()
