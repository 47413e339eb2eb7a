"""What a result for a named release holds, and what is refused. `test_old_releases` runs them."""

import onnx
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa
from onnx_sdpa_fuse.check.running import sessions
from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.operators.records import Release
from tests.backends.cases import EXAMPLES, of_example
from tests.passes.attention.test_sorting import encoder
from tests.rule_book import feeds_for
from tests.support import MODELS, assert_same_outputs, count, example, rule, session, to_float16


@pytest.mark.parametrize("release", ["1.18", "1.23", "1.28"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_result_needs_no_later_release(name, release):
    options = {"runtime": f"onnxruntime-{release}", "layers": True}
    report, case = analyze(example(name), **options), of_example(name, **options)
    assert report.all_fused
    assert Release.parse(report.oldest_onnxruntime) <= Release.parse(release)
    runner = session(case.model)
    case.check([runner.run(None, feed) for feed in case.feeds])


def test_the_file_format_is_lowered_and_an_opset_is_not():
    model = rule("textbook")
    model.ir_version = 11
    assert fuse_sdpa(model, runtime="onnxruntime-1.22").ir_version == 10
    model.opset_import[0].version = 23
    with pytest.raises(FuseError, match=r"opset 23, which needs onnxruntime 1\.23"):
        fuse_sdpa(model, runtime="onnxruntime-1.22")


@pytest.mark.parametrize("name", ["onnxruntime-1.17", "onnxruntime-", "onnxruntime-2", "trt", None])
def test_an_unknown_runtime_is_refused(name):
    with pytest.raises(FuseError, match="runtime must be"):
        fuse_sdpa(rule("textbook"), runtime=name)


@pytest.mark.parametrize(
    ("release", "types"), [("1.19", {onnx.TensorProto.FLOAT}), ("1.20", {onnx.TensorProto.FLOAT16})]
)
def test_max_runs_in_float32_where_float16_overruns_its_output(release, types):
    fused = fuse_sdpa(to_float16(rule("mask_added")), runtime=f"onnxruntime-{release}")
    results = {node.output[0] for node in fused.graph.node if node.op_type == "Max"}
    values = onnx.shape_inference.infer_shapes(fused).graph.value_info
    assert {each.type.tensor_type.elem_type for each in values if each.name in results} == types


@pytest.mark.parametrize(("release", "detours"), [("1.20", 1), ("1.21", 0)])
def test_infinity_bypasses_a_root_that_would_make_it_nan(release, detours):
    model = rule("mask_added")
    fused = fuse_sdpa(model, runtime=f"onnxruntime-{release}")
    assert (count(fused, "Sqrt"), count(fused, "Where")) == (1, detours)
    assert_same_outputs(model, fused, feeds_for(model))


@pytest.mark.parametrize(("release", "inputs"), [("1.18", 3), ("1.19", 2)])
def test_a_norm_gets_a_shift_where_it_would_abort_without_one(release, inputs):
    model = encoder()
    fused = fuse_sdpa(model, runtime=f"onnxruntime-{release}", guards=False)
    norms = [node for node in fused.graph.node if node.op_type == "LayerNormalization"]
    assert [len(node.input) for node in norms] == [inputs] * 2
    assert_same_outputs(model, fused, feeds_for(model))


@pytest.mark.parametrize("flags", [[], ["--runtime", "onnxruntime-1.20"]], ids=str)
def test_an_older_installed_release_gets_a_warning(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sessions.onnxruntime(), "__version__", "1.20.1")
    assert main([str(MODELS / "encoder.onnx"), str(tmp_path / "fused.onnx"), *flags]) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    assert ("pass --runtime onnxruntime-1.20" in printed) == (not flags)
