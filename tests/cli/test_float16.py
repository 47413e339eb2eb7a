"""`--float16` from the command line."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.quantization import quantize_dynamic

from onnx_sdpa_fuse.cli import jobs, main
from tests.passes.precision.models import WIDTH, between_layers, build
from tests.passes.precision.support import float16_interface, stored_types
from tests.support import ROOT, example, rule, to_float16

ROWS = f"float[B,S,{WIDTH}]"
SCALED = "u = Mul(h, k) v = MatMul(u, w) z = Div(v, k)"


def saved(model, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return str(path)


def test_the_report_says_what_stayed_and_how_that_is_known(tmp_path, capsys):
    source = saved(between_layers(SCALED, k=1e6, w=(WIDTH, WIDTH)), tmp_path / "in.onnx")
    output, report = tmp_path / "out.onnx", tmp_path / "report.json"
    flags = ["--float16", "--verify", "--explain", "--report", str(report)]
    assert main([source, str(output), *flags]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for words in ("float32, for large values: 2", "headroom", "not proven", "--inputs", "cosine"):
        assert words in text
    conversion = json.loads(report.read_text())["float16"]
    assert [each["name"] for each in conversion["kept_in_float32"]] == ["u", "v"]
    assert "B=2, S=11" in conversion["inputs"]
    assert stored_types(onnx.load(output))["w_in"] == "float16"


def test_given_inputs_reach_the_ranges_and_against_finds_what_they_would_overflow(tmp_path, capsys):
    source = saved(between_layers(SCALED, k=100.0, w=(WIDTH, WIDTH)), tmp_path / "in.onnx")
    noise = np.random.default_rng(0).standard_normal((2, 5, WIDTH), np.float32)
    np.savez(feeds := tmp_path / "feeds.npz", x=noise * 500)
    output, loud = str(tmp_path / "out.onnx"), ["--inputs", str(feeds)]
    for flags, status in (([], 1), (loud, 0)):
        assert main([source, output, "--float16", *flags]) == 0
        assert main([source, "--against", output, "--verify", *loud]) == status
        assert ("overflows float16" in capsys.readouterr().err) == bool(status)


def test_without_a_safe_conversion_the_output_is_untouched(tmp_path, capsys):
    model = build(f"{ROWS} x", f"{ROWS} y", "y = MatMul(x, w)", w=np.eye(WIDTH) * 1e6)
    (output := tmp_path / "out.onnx").write_text("precious")
    assert main([saved(model, tmp_path / "in.onnx"), str(output), "--float16"]) == 1
    assert "no safe conversion" in capsys.readouterr().err
    assert output.read_text() == "precious"


def test_without_onnxruntime_it_names_the_extra(tmp_path):
    script = "import sys; sys.modules['onnxruntime'] = None; import onnx_sdpa_fuse.__main__"
    source = saved(rule("textbook"), tmp_path / "in.onnx")
    command = [sys.executable, "-c", script, source, "--float16"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2
    assert "onnx-sdpa-fuse[gpu]" in done.stderr
    assert len(done.stderr.splitlines()) == 1


def _with_cache_names(model):
    text = onnx.printer.to_text(model)
    for old, new in (("past_k", "past_key_values.0.key"), ("present_k", "present.0.key")):
        text = text.replace(old, f'"{new}"')
    return onnx.parser.parse_model(text)


@pytest.mark.parametrize("is_attended", [True, False])
def test_caches_are_alike_in_all_files_of_a_folder(is_attended, tmp_path, capsys):
    first = "present_k = MatMul(x, w) y = Relu(present_k)"
    unattended = build(f"{ROWS} x", f"{ROWS} y, {ROWS} present_k", first, w=(WIDTH, WIDTH))
    step = rule("growing_cache")
    saved(_with_cache_names(step), tmp_path / "in" / "step.onnx")
    saved(_with_cache_names(step if is_attended else unattended), tmp_path / "in" / "first.onnx")
    status = main([str(tmp_path / "in"), str(tmp_path / "out"), "--float16", "--no-guards"])
    assert (status, (tmp_path / "out").exists()) == (1 - is_attended, is_attended)
    assert ("would differ in type" in capsys.readouterr().err) != is_attended
    for path in tmp_path.glob("out/*.onnx"):
        assert "present.0.key" in float16_interface(onnx.load(path))


@pytest.mark.parametrize("flags", ["--fast", "--fast --device cpu", "--fast --shared-cache 32"])
def test_a_folder_with_several_precisions_of_one_model_converts(flags, tmp_path):
    source = tmp_path / "in"
    saved(example("decoder"), source / "model.onnx")
    saved(to_float16(example("decoder")), source / "half.onnx")
    quantize_dynamic(source / "model.onnx", source / "int8.onnx")
    assert main([str(source), str(tmp_path / "out"), *flags.split()]) == 0
    assert len(list(tmp_path.glob("out/*.onnx"))) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.sweep
def test_a_large_weight_is_converted_as_it_is_streamed(tmp_path):
    rows = 2**22
    model = build("int64[B,S] ids", f"{ROWS} y", "y = Gather(table, ids)")
    table = model.graph.initializer.add(
        name="table", dims=[rows, WIDTH], data_type=onnx.TensorProto.FLOAT
    )
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek(rows * WIDTH * 4 - 4)
        file.write(np.float32(7).tobytes())
    script = (
        "import sys; from onnx_sdpa_fuse.cli import main; main(sys.argv[1:]);"
        " print(open('/proc/self/status').read())"
    )
    paths = tmp_path / "in.onnx", tmp_path / "out.onnx"
    command = [sys.executable, "-c", script, *paths, "--float16"]
    status = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert int(status.split("VmHWM:")[1].split()[0]) < 300 * 1024
    data = tmp_path / "out.onnx.data"
    assert np.fromfile(data, np.float16, offset=rows * WIDTH * 2 - 2) == [7]
    data.unlink()


def test_verify_gives_the_verdict_of_the_trial_without_running_again(tmp_path, monkeypatch):
    source = saved(between_layers(SCALED, k=2.0, w=(WIDTH, WIDTH)), tmp_path / "in.onnx")
    output, reports = str(tmp_path / "out.onnx"), [tmp_path / "kept.json", tmp_path / "anew.json"]
    with monkeypatch.context() as patched:
        patched.delattr(jobs, "verify")
        assert main([source, output, "--float16", "--verify", "--report", str(reports[0])]) == 0
    assert main([source, "--against", output, "--verify", "--report", str(reports[1])]) == 0
    kept, anew = (json.loads(each.read_text())["verification"] for each in reports)
    assert kept == anew


@pytest.mark.parametrize("spoiled", ["weight", "node"])
def test_a_file_that_is_not_what_was_tried_is_verified_anew(spoiled, tmp_path, monkeypatch, capsys):
    def spoil(model, *arguments):
        result = real(model, *arguments)
        if spoiled == "node":
            next(node for node in model.graph if node.op_type == "Div").op_type = "Mul"
        else:
            weight = model.graph.initializers["w_in"]
            weight.const_value = ir.tensor(weight.const_value.numpy()[::-1].copy(), name="w_in")
        return result

    real = jobs.run_stages
    monkeypatch.setattr(jobs, "run_stages", spoil)
    source = saved(between_layers(SCALED, k=2.0, w=(WIDTH, WIDTH)), tmp_path / "in.onnx")
    assert main([source, "--float16", "--verify"]) == 1
    assert "differs" in capsys.readouterr().err
