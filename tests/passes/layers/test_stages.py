"""`--layers` on whole exports, in other types, and on its own results."""

import onnx
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from onnx_sdpa_fuse.report import text
from tests import support
from tests.passes.precision.models import build
from tests.support import count, example, rule, session


@pytest.mark.parametrize("name", ["encoder", "decoder", "vision"])
def test_nothing_stays_written_out_and_a_second_run_changes_nothing(name):
    fused = fuse_sdpa(example(name), layers=True)
    assert not any(count(fused, each) for each in ("ReduceMean", "Erf", "Sigmoid", "Softmax"))
    assert fuse_sdpa(fused, layers=True) == fused


def test_fences_stay_though_they_look_idle():
    def fences(model):
        nodes = list(support.nodes(model.graph))
        shapes = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Shape"}
        reshapes = (node.input for node in nodes if node.op_type == "Reshape")
        return [value for value, shape in reshapes if shapes.get(shape) == value]

    fused = fuse_sdpa(example("encoder"))
    assert fences(fuse_sdpa(fused, layers=True)) == fences(fused) != []
    assert len(fences(fuse_sdpa(example("encoder"), layers=True))) == len(fences(fused))


@pytest.mark.parametrize(
    "name", ["layer_norm", "rms_norm", "skip_norm", "gelu", "gelu_node", "silu"]
)
def test_float64_keeps_its_precision(name):
    model = rule(name, ("float", "double"))
    assert fuse_sdpa(model, layers=True) == model


@pytest.mark.parametrize(("release", "expected"), [("1.26", 0), ("1.27", 1)])
def test_no_skip_norm_for_releases_that_sum_it_in_16_bits(release, expected):
    fused = fuse_sdpa(rule("skip_norm"), layers=True, runtime=f"onnxruntime-{release}")
    assert count(fused, "SkipLayerNormalization") == expected
    assert analyze(rule("skip_norm"), layers=True).oldest_onnxruntime == "1.27"


@pytest.mark.parametrize("width", [1, 4097])
@pytest.mark.parametrize("name", ["layer_norm", "skip_norm", "gelu"])
def test_any_width(name, width):
    model = rule(name, ("16", str(width)))
    feed = support.feed_for(model, {"B": 2, "S": 3})
    support.assert_same_outputs(model, fuse_sdpa(model, layers=True), [feed])


@pytest.mark.parametrize("opset", [11, 12])
def test_old_opsets(opset):
    model = rule("layer_norm", ('"": 13', f'"": {opset}'))
    fused = fuse_sdpa(model, layers=True)
    assert count(fused, "LayerNormalization") == 1
    support.assert_same_outputs(model, fused, [support.feed_for(model, {"S": 3})])


@pytest.mark.parametrize(("device", "skip_norms"), [("cuda", 5), ("cpu", 0)])
def test_a_norm_takes_in_its_residual_only_where_that_is_faster(device, skip_norms):
    fused = fuse_sdpa(example("encoder"), layers=True, guards=False, device=device)
    assert count(fused, "SkipLayerNormalization") == skip_norms


def test_on_the_cpu_onnxruntime_cannot_join_a_norm_to_its_residual_either(tmp_path):
    def joined_at_load(model):
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return count(onnx.load(options.optimized_model_filepath), "SkipLayerNormalization")

    fused = fuse_sdpa(example("encoder"), layers=True, device="cpu")
    assert joined_at_load(example("encoder")) > joined_at_load(fused) == 0
    assert fuse_sdpa(fused, layers=True, device="cpu") == fused


@pytest.mark.parametrize(
    ("name", "change", "kind", "words"),
    [
        (
            "skip_norm",
            ("float[3,S,16] residual", "float[3,1,16] residual"),
            "norm with its residual",
            "summands",
        ),
        ("gelu", ("{0.5}", "{0.4}"), "GELU", "do not multiply out to GELU"),
    ],
)
def test_a_rule_that_nearly_matched_leaves_its_reason(name, change, kind, words):
    report = analyze(rule(name, change), layers=True)
    (miss,) = report.near_misses
    assert (miss.kind, words in miss.reason) == (kind, True)
    assert words not in str(report)
    assert words in " ".join(text.render(report, explain=True).split())
    assert analyze(rule(name), layers=True).near_misses == ()


def test_a_widened_bfloat16_activation_still_loads_on_the_cpu():
    body = "u = Cast <to = 1> (x) a = Sigmoid(u) w = Mul(u, a) y = Cast <to = 16> (w)"
    model = build("bfloat16[B,S,64] x", "bfloat16[B,S,64] y", body)
    fused = fuse_sdpa(model, layers=True, device="cpu")
    assert count(fused, "Sigmoid") == 0
    assert session(fused).get_outputs()[0].type == "tensor(bfloat16)"
