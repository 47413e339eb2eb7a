"""Results pass through the tools that come next, and say how they were made."""

import json
import os
import subprocess
import sys

import onnx
import pytest
from onnxruntime import quantization

from onnx_sdpa_fuse import __version__, analyze, fuse_sdpa
from tests.backends import elsewhere
from tests.backends.cases import example_feeds, of_example
from tests.graph.test_branches import feeds, stack
from tests.support import assert_same_outputs, count, example, rule, session

# Of the largest output. The examples have large random weights, on which 8 bits are coarse.
QUANTISED = 0.25


@pytest.fixture
def through(tmp_path):
    """Pass a model through a tool that reads one file and writes another."""

    def run(tool, model, *arguments, **keywords):
        onnx.save(model, source := tmp_path / "in.onnx")
        tool(str(source), str(result := tmp_path / "out.onnx"), *arguments, **keywords)
        return onnx.load(result)

    return run


def check(case, model, **changes):
    runner = session(model)
    case._replace(**changes).check([runner.run(None, feed) for feed in case.feeds])


def optimise(source, result):
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(source).save_model_to_file(result)


@pytest.mark.torch  # The optimiser imports it.
@pytest.mark.parametrize("options", [{}, {"guards": False}, {"layers": True}], ids=str)
@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_the_transformer_optimiser_keeps_the_result_right(name, options, through):
    case = of_example(name, **options)
    optimised = through(optimise, case.model)
    assert count(optimised, "Attention") == count(case.model, "Attention")
    check(case, optimised)


@pytest.mark.torch
def test_the_transformer_optimiser_keeps_what_only_a_nested_branch_reads(through):
    model = stack(2)
    fused = fuse_sdpa(model)
    assert count(fused, "If") > 1
    assert_same_outputs(model, through(optimise, fused), feeds(model))


@pytest.mark.network
def test_onnxslim_keeps_the_result_right(through, tmp_path):
    elsewhere.pip_install(tmp_path, "onnxslim", "colorama")

    def slim(*paths):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        subprocess.run([sys.executable, "-m", "onnxslim", *paths], env=environment, check=True)

    case = of_example("decoder", layers=True)
    slimmed = through(slim, case.model)
    assert count(slimmed, "Attention") == count(case.model, "Attention")
    check(case, slimmed)


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_dynamic_quantisation_may_come_first(name, through):
    quantised = through(quantization.quantize_dynamic, example(name))
    assert analyze(quantised).all_fused
    # A last bit of an activation can become a whole step of the next product.
    assert_same_outputs(quantised, fuse_sdpa(quantised), example_feeds(name), 0.1)


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_dynamic_quantisation_of_products_may_come_afterwards(name, through):
    """Unless told otherwise, the quantiser takes the standard Attention for onnxruntime's own."""
    case = of_example(name)
    settings = {"op_types_to_quantize": ["MatMul"], "extra_options": {"EnableSubgraph": True}}
    quantised = through(quantization.quantize_dynamic, case.model, **settings)
    assert count(quantised, "MatMul") <= 1 < count(quantised, "MatMulInteger")
    check(case, quantised, tolerance=QUANTISED, ignores_padding=True)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


@pytest.mark.parametrize("name", ["encoder", "vision"])
def test_static_quantisation_comes_after_fusing_without_guards(name, through):
    case = of_example(name, guards=False)
    settings = {
        "op_types_to_quantize": ["MatMul"],
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantised = through(quantization.quantize_static, case.model, Samples(case.feeds), **settings)
    assert count(quantised, "Attention") == 2 < count(quantised, "QuantizeLinear")
    check(case, quantised, tolerance=QUANTISED)


def test_the_metadata_and_the_report_say_how_a_result_was_made():
    model, options = rule("textbook"), {"runtime": "standard", "layers": True}
    model.metadata_props.add(key="author", value="someone")
    report, fused = analyze(model, **options), fuse_sdpa(model, **options)
    metadata = {each.key: each.value for each in fused.metadata_props}
    assert metadata["author"] == "someone"
    assert metadata["onnx_sdpa_fuse.version"] == report.tool_version == __version__
    assert json.loads(metadata["onnx_sdpa_fuse.options"]) == report.options
    assert report.options.items() >= options.items()


def test_a_model_that_stays_gets_no_metadata():
    model = rule("textbook", ("Softmax(scores)", "Relu(scores)"))
    assert not fuse_sdpa(model).metadata_props
