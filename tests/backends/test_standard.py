"""`runtime="standard"` gives plain ONNX, which runtimes other than onnxruntime run."""

import functools
import shutil

import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_sdpa_fuse import analyze
from tests.backends import elsewhere
from tests.backends.cases import EXAMPLES, of_example, of_rule
from tests.rule_book import FORMS
from tests.support import count, example, nodes, rule

OPTIONS = {
    "alone": {},
    "layers": {"layers": True},
    "float16": {"float16": True},
    "both": {"layers": True, "float16": True},
}
MASKED = {"causal", "mask_padding", "mask_where", "grouped_heads", "growing_cache", "nan_guard"}
MASKED |= {"fixed_cache", "rotary", "sinks", "soft_cap", "window", "odd_sizes"}


@functools.cache
def standard(name, options):
    return of_example(name, runtime="standard", **OPTIONS[options])


@functools.cache
def standard_rules():
    return [of_rule(each, runtime="standard") for each in FORMS if each.name in MASKED]


def every_case():
    return [standard(name, each) for name in EXAMPLES for each in OPTIONS] + standard_rules()


def shapes(model):
    values = (*model.graph.input, *model.graph.output)
    return [(each.name, each.type.tensor_type.shape) for each in values]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_result_is_plain_and_keeps_its_declared_shapes(name, options):
    fused = standard(name, options).model
    assert (count(fused, "Attention"), count(fused, "If"), count(fused, "Softmax")) == (2, 0, 0)
    assert {each.domain for each in (*nodes(fused.graph), *fused.opset_import)} == {""}
    onnx.checker.check_model(fused, full_check=True)
    onnx.shape_inference.infer_shapes(fused, check_type=True, strict_mode=True, data_prop=True)
    assert shapes(fused) == shapes(example(name))


def test_the_reference_evaluator_agrees():
    for case in every_case():
        evaluator = ReferenceEvaluator(case.model)
        case.check([evaluator.run(None, feed) for feed in case.feeds])


def test_attention_has_only_what_the_tensorrt_parser_documents():
    """No past, key lengths, second output or head counts. A soft cap has no other spelling."""
    for case in every_case():
        for node in (each for each in nodes(case.model.graph) if each.op_type == "Attention"):
            allowed = {"scale", "is_causal", *["softcap"] * case.name.startswith("soft_cap")}
            assert len(node.input) <= 4 and len(node.output) == 1, case.name
            assert {each.name for each in node.attribute} <= allowed, case.name


def test_the_report_names_what_some_runtimes_will_not_take():
    assert "TensorRT" in " ".join(analyze(rule("soft_cap"), runtime="standard").notes)
    assert analyze(rule("textbook"), runtime="standard").notes == ()


@pytest.mark.network
def test_openvino_agrees(tmp_path):
    assert elsewhere.openvino(tmp_path).failures(every_case()) == {}


@pytest.mark.network
@pytest.mark.skipif(not shutil.which("npm"), reason="needs node and npm")
def test_onnxruntime_web_agrees(tmp_path):
    assert elsewhere.onnxruntime_web(tmp_path).failures(every_case()) == {}
