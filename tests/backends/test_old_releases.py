"""Results run, and are right, on the release that they are made for or that their report names."""

import copy
import functools
import os
from collections import defaultdict

import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseSdpaPass, fuse_sdpa
from tests.backends import elsewhere
from tests.backends.cases import EXAMPLES, Case, of_example, of_rule, outputs_of
from tests.passes.attention.test_sorting import ROTARY, encoder
from tests.rule_book import FORMS, SIZES, feeds_for
from tests.support import OPTION_SETS, count, feed_for, to_float16

pytestmark = pytest.mark.network
# Those with faults of their own, and the first with more operators. Name others in the variable.
RELEASES = os.environ.get("ONNXRUNTIME_RELEASES", "1.18 1.19 1.23").split()
WHOLE = [{}, {"layers": True, "float16": True}]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return functools.cache(lambda each: elsewhere.onnxruntime(tmp_path_factory.mktemp(each), each))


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
        expected = outputs_of(model, feeds)
        for options in OPTION_SETS:
            result = FuseSdpaPass(**options)(ir.from_proto(copy.deepcopy(model)))
            if release := result.report.oldest_onnxruntime:
                fused = ir.to_proto(result.model)
                del fused.metadata_props[:]
                case = Case(f"{name} {options}", fused, feeds, expected, tolerance)
                cases[release].setdefault(fused.SerializeToString(), case)
    return {release: list(each.values()) for release, each in cases.items()}


def test_the_stated_release_runs_the_result(installed):
    found = {each: installed(each).failures(cases) for each, cases in cases_by_release().items()}
    assert {release: failures for release, failures in found.items() if failures} == {}


def rotary_without_padding(runtime):
    model = encoder(layer=ROTARY)
    feeds = [feed_for(model, {"B": 2, "S": 5}, "open")]
    fused = fuse_sdpa(model, runtime=runtime, skip_padding=True, device="cpu")
    return Case("rotary without padding", fused, feeds, outputs_of(model, feeds), 1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_a_named_release_runs_the_result(release, installed):
    runtime = f"onnxruntime-{release}"
    cases = [of_example(name, runtime=runtime, **each) for name in EXAMPLES for each in WHOLE]
    cases.append(of_example("encoder", runtime=runtime, skip_padding=True, device="cpu"))
    tuned_for_cuda = of_example("encoder", runtime=runtime, skip_padding=True)
    if not count(tuned_for_cuda.model, "PackedMultiHeadAttention"):  # That has no CPU kernel.
        cases.append(tuned_for_cuda)
    cases.append(rotary_without_padding(runtime))
    # 1.18 fails on two of the originals, and the others have opsets that need later releases.
    unfit = {"mask_mild_fill", "two_products", "standard_attention", "fixed_cache_tensor_scatter"}
    cases += [of_rule(each, runtime=runtime) for each in FORMS if each.name not in unfit]
    assert installed(release).failures(cases) == {}
