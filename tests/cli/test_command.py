"""The command's flags, output and exit status."""

import contextlib
import io
import json
import re
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.cli import jobs, main, terminal
from tests.support import MODELS, PROVIDER, ROOT, count, parse, rule

ENCODER, DECODER = str(MODELS / "encoder.onnx"), str(MODELS / "decoder.onnx")


@pytest.fixture
def saved(tmp_path):
    def save(model):
        onnx.save(model, tmp_path / "in.onnx")
        return str(tmp_path / "in.onnx")

    return save


def test_alike_blocks_share_a_row(capsys):
    assert main([DECODER]) == 0
    captured = capsys.readouterr()
    assert captured.out.startswith("Fused 2 of 2 attention blocks.")
    rows = [line.split() for line in captured.out.splitlines() if line.strip()[:1].isdigit()]
    assert rows == [
        ["2", "4/2", "16", "float32", "1/sqrt(d)", "causal", "+", "padding,", "cache", "Attention"]
    ]
    assert captured.err == ""


def test_output_can_be_redirected_within_python():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([ENCODER]) == 0
    assert output.getvalue().startswith("Fused 2 of 2")


def test_output_is_short_unless_asked_to_explain(capsys):
    main([DECODER])
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= 12
    for words in ("4 other rewrites", "onnxruntime 1.28", "Next: --fast"):
        assert words in short
    main([DECODER, "--explain"])
    long = capsys.readouterr().out
    for words in ("Rotary embedding: 4", "if unpadded", "not com.microsoft.GroupQueryAttention"):
        assert (words in short, words in long) == (False, True)


@pytest.mark.parametrize(("device", "expected"), [("cuda", 3), ("cpu", 0)])
def test_a_note_shows_only_for_its_device(device, expected, capsys):
    main([str(MODELS), "--device", device, "--explain"])
    assert capsys.readouterr().out.count("In float32") == expected


@pytest.mark.parametrize(("model", "flag"), [(ENCODER, "skip-padding"), (DECODER, "shared-cache")])
def test_the_usual_command_prints_twenty_lines_and_ends_with_the_next_step(model, flag, capsys):
    assert main([model, "--fast", "--verify", "--benchmark"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 20
    assert {"Fused", "Verified", "Speed-up", "Needs"} <= {each.split(" ")[0] for each in lines}
    assert lines[-1].startswith("Next:") and f"--{flag}" in lines[-1]


def test_a_flag_that_was_given_is_no_next_step(capsys):
    assert main([ENCODER, "--layers", "--skip-padding"]) == 0
    assert "Next:" not in capsys.readouterr().out


def test_a_folder_gets_a_table_with_a_row_for_each_file(tmp_path, capsys):
    flags = ["--fast", "--device", "cpu", "--skip-padding", "--verify"]
    assert main([str(MODELS), str(tmp_path / "out"), *flags]) == 0
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if "MiB" in line]
    assert [(row[0], row[1], row[6]) for row in rows] == [
        (f"{name}.onnx", "2", "passed") for name in ("decoder", "encoder", "vision")
    ]
    assert printed.count("Needs onnxruntime") == 1 and "changes nothing" not in printed


def test_a_long_run_logs_a_line_for_each_model_and_stage(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
    assert main([str(MODELS), "--verify"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert lines.count("vision.onnx: Running the fused model") == 1
    assert len(lines) == len(set(lines))


def test_what_is_not_exported_yet_is_told_how(tmp_path, capsys):
    (tmp_path / "model.safetensors").write_bytes(bytes(64))
    for source in ("openai/whisper-tiny", tmp_path, tmp_path / "model.safetensors"):
        assert main([str(source)]) == 2
        assert "optimum-cli export onnx --model" in capsys.readouterr().err
    assert main(["missing.onnx"]) == 2
    assert "optimum" not in capsys.readouterr().err


def test_help_starts_with_the_usual_flags(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    flags = re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert flags[:4] == ["--fast", "--device", "--verify", "--benchmark"]


def test_model_without_attention_is_written_with_a_notice(saved, tmp_path, capsys):
    model = parse(
        '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {y = Relu(x)}'
    )
    assert main([saved(model), str(tmp_path / "out.onnx"), "--require-all"]) == 0
    assert "Nothing to fuse" in capsys.readouterr().out
    assert onnx.load(tmp_path / "out.onnx").graph.node[0].op_type == "Relu"


@pytest.mark.parametrize(("change", "status"), [("Relu(product)", 1), ("Relu(q)", 0)])
def test_require_all_fails_only_for_attention(change, status, saved, tmp_path):
    source, output = saved(rule("textbook", ("Mul(product, scale)", change))), tmp_path / "out.onnx"
    assert main([source, str(output), "--require-all"]) == status
    assert output.exists() == (status == 0)


def test_strict_scale_refuses_a_scale_four_percent_off(saved, capsys):
    source = saved(rule("textbook", ("{0.25}", "{0.26}")))
    assert main([source, "--require-all"]) == 0
    assert "0.26 (not 1/sqrt(d))" in capsys.readouterr().out
    assert main([source, "--require-all", "--strict-scale"]) == 1
    assert "Its scale is 0.26" in capsys.readouterr().out


def test_flags_reach_the_model(tmp_path, capsys):
    output = tmp_path / "out.onnx"
    assert main([ENCODER, str(output), "--no-guards", "--target", "mha", "--quiet"]) == 0
    assert [count(onnx.load(output), name) for name in ("If", "MultiHeadAttention")] == [0, 2]
    assert capsys.readouterr().out == ""


def test_json_report_of_version_1(tmp_path):
    path = tmp_path / "report.json"
    assert main([DECODER, "--report", str(path), "--verify"]) == 0
    report = json.loads(path.read_text())
    assert report["version"] == 1
    assert set(report) >= {
        "fused",
        "unfused",
        "kept",
        "opset_before",
        "opset_after",
        "oldest_onnxruntime",
        "notes",
    }
    assert set(report["fused"][0]) >= {
        *("name", "output", "dtype", "heads", "kv_heads", "head_size", "value_head_size", "scale"),
        *(
            "default_scale",
            "scale_on_query",
            "mask",
            "features",
            "operator",
            "routes",
            "objections",
        ),
    }
    assert set(report["fused"][0]["routes"][0]) >= {
        "when",
        "operator",
        "mask",
        "kernel",
        "kernel_without_cudnn",
        "limit",
    }
    assert report["verification"]["passed"] is True


def test_report_cannot_replace_the_model(saved, capsys):
    source = saved(rule("textbook"))
    assert main([source, "--report", source]) == 2
    assert onnx.load(source) == rule("textbook")


def test_names_cannot_steer_the_terminal(saved, capsys):
    model = rule("textbook", ("Mul(product, scale)", "Relu(product)"))
    for node in model.graph.node:
        node.name = f"\x1b[2J\n{node.op_type}"
    main([saved(model)])
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "\\x1b[2J\\nRelu" in output


def test_mismatch_names_the_block_and_writes_nothing(tmp_path, monkeypatch, capsys):
    real = jobs.run_stages

    def with_a_wrong_scale(model, *arguments):
        result = real(model, *arguments)
        last = [node for node in model.graph if node.op_type == "Attention"][-1]
        last.attributes.add(ir.AttrFloat32("scale", 0.3))
        return result

    monkeypatch.setattr(jobs, "run_stages", with_a_wrong_scale)
    (output := tmp_path / "out.onnx").write_text("precious")
    report = tmp_path / "report.json"
    assert (
        main([ENCODER, str(output), "--verify", "--no-guards", "--quiet", "--report", str(report)])
        == 1
    )
    second = json.loads(report.read_text())["fused"][1]["name"]
    assert f"the block '{second}' is the first that differs" in capsys.readouterr().err
    assert output.read_text() == "precious"


def test_given_inputs_and_sizes(tmp_path, capsys):
    np.savez(feeds := tmp_path / "feeds.npz", input_ids=np.ones((5, 6), np.int64))
    assert main([ENCODER, "--verify", "--inputs", str(feeds), "--explain"]) == 0
    assert "batch=5, length=6, left-padded, given inputs" in capsys.readouterr().out
    assert main([ENCODER, "--benchmark", "--dim", "length=20"]) == 0
    assert "length=20" in capsys.readouterr().out
    assert main([ENCODER, "--verify", "--dim", "size=3"]) == 2
    assert "it has 'batch', 'length'" in capsys.readouterr().err
    assert main([ENCODER, "--verify", "--inputs", ENCODER]) == 2


def test_fusing_needs_no_onnxruntime_and_verify_names_the_extra():
    script = "import sys; sys.modules['onnxruntime'] = None; import onnx_sdpa_fuse.__main__"
    command = [sys.executable, "-c", script, ENCODER]
    assert subprocess.run(command, capture_output=True, cwd=ROOT).returncode == 0
    done = subprocess.run([*command, "--verify"], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2
    assert "onnx-sdpa-fuse[cpu]" in done.stderr


@pytest.mark.parametrize(("expected", "status"), [("2", 0), ("3", 1)])
def test_expect_counts_fused_blocks(expected, status, tmp_path):
    assert main([ENCODER, str(output := tmp_path / "out.onnx"), "--expect", expected]) == status
    assert output.exists() == (status == 0)


def test_a_report_on_standard_output_is_all_that_is_there(capsys):
    assert main([ENCODER, "--report", "-"]) == 0
    assert len(json.loads(capsys.readouterr().out)["fused"]) == 2


def test_a_result_that_does_not_load_is_not_written(tmp_path, monkeypatch, capsys):
    real = jobs.run_stages

    def with_a_wrong_type(model, *arguments):
        result = real(model, *arguments)
        model.graph.outputs[0].dtype = ir.DataType.INT64
        return result

    monkeypatch.setattr(jobs, "run_stages", with_a_wrong_type)
    assert main([ENCODER, str(output := tmp_path / "out.onnx")]) == 1
    assert "the result does not load" in capsys.readouterr().err
    assert not output.exists()


def test_against_compares_two_models_and_fuses_nothing(saved, tmp_path, capsys):
    source, other = saved(rule("textbook")), str(tmp_path / "other.onnx")
    for scale, status in (("{0.25}", 0), ("{0.3}", 1)):
        onnx.save(rule("textbook", ("{0.25}", scale)), other)
        assert main([source, "--against", other, "--verify"]) == status
        assert "Fused" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main([source, str(tmp_path / "out.onnx"), "--against", other, "--verify"])


@pytest.mark.parametrize("flags", [["--verify", "--dim", "length=" + "9" * 20], ["x" * 300]])
def test_absurd_arguments_get_one_line(flags, capsys):
    assert main([ENCODER, *flags]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_json_report_gives_the_reason_of_a_refusal(saved, capsys):
    model = rule("textbook")
    model.opset_import[0].version = 23
    assert main([saved(model), "--runtime", "onnxruntime-1.18", "--report", "-"]) == 1
    assert "opset 23" in json.loads(capsys.readouterr().out)["refusal"]


def test_a_folder_warns_of_a_name_that_no_model_has(capsys):
    assert main([str(MODELS), "--verify", "--dim", "bacth=3", "--dim", "length=5"]) == 0
    printed = capsys.readouterr().out
    assert "'bacth'" in printed and "'length'" not in printed


def test_an_error_in_a_folder_names_the_model(tmp_path, capsys):
    np.savez(feeds := tmp_path / "feeds.npz", input_ids=np.ones((1, 2), np.float32))
    assert main([str(MODELS), "--verify", "--inputs", str(feeds)]) == 2
    assert "decoder.onnx: " in capsys.readouterr().err


@pytest.mark.skipif(PROVIDER == CUDA, reason="needs a machine without CUDA")
def test_a_result_that_needs_cuda_is_written_though_it_cannot_be_timed(tmp_path, capsys):
    paths = MODELS / "encoder.onnx", tmp_path / "out.onnx"
    assert main([*map(str, paths), "--skip-padding", "--benchmark"]) == 0
    assert "Nothing was timed" in capsys.readouterr().out and paths[1].exists()


def test_a_runtime_that_dies_gives_a_message_and_leaves_nothing(tmp_path):
    program = (
        "import os, sys, onnxruntime; from onnx_sdpa_fuse.cli import main;"
        " onnxruntime.InferenceSession.run = lambda *_, **__: os.kill(os.getpid(), 9);"
        " sys.exit(main())"
    )
    arguments = [MODELS / "encoder.onnx", tmp_path / "out.onnx", "--verify"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "the process died" in done.stderr
    assert list(tmp_path.iterdir()) == []
