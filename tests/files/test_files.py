"""Reading and writing: bad input gets one line, and nothing is ever lost."""

import gzip
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import verify
from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.files.staging import Staging
from onnx_sdpa_fuse.graph.tensors import ConvertedTensor
from tests.support import MODELS, ROOT, count, example, rule

ENCODER = MODELS / "encoder.onnx"


def with_external_data(path, location="weights.bin"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.load(ENCODER), path, save_as_external_data=True, location=location)
    return path


def pointing_at(path, location):
    model = onnx.load(with_external_data(path), load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_is_fused(path):
    assert count(onnx.load(path), "Softmax") == 0
    assert verify(ENCODER, path, dims={"batch": 2}).passed


def leave_by_link(path):
    data = with_external_data(path).with_name("weights.bin")
    data.rename(outside := path.parent.parent / "outside.bin")
    data.symlink_to(outside)


BAD_INPUTS = {
    "No such file": lambda path: None,
    "folder": lambda path: path.mkdir(),
    "is empty": lambda path: path.touch(),
    "cut off": lambda path: path.write_bytes(ENCODER.read_bytes()[:50000]),
    "not an ONNX model": lambda path: path.write_text("hello, world\n"),
    "no outputs or opset": lambda path: path.write_bytes(ENCODER.read_bytes()[:2]),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "PyTorch checkpoint or zip": lambda path: path.write_bytes(b"PK\x03\x04" + bytes(60)),
    "PyTorch checkpoint or pickle": lambda path: path.write_bytes(b"\x80\x02" + bytes(60)),
    "is missing": lambda path: with_external_data(path).with_name("weights.bin").unlink(),
    "too short": lambda path: os.truncate(with_external_data(path).with_name("weights.bin"), 99),
    "'../weights.bin' of": lambda path: pointing_at(path, "../weights.bin"),
    "leaves the model's folder": lambda path: pointing_at(path, str(path.with_name("weights.bin"))),
    "leaves": leave_by_link,
    ".ort format": lambda path: path.write_bytes(b"\x14\0\0\0ORTM" + bytes(60)),
    "gzip": lambda path: path.write_bytes(gzip.compress(ENCODER.read_bytes())),
    "is text": lambda path: path.write_text(onnx.printer.to_text(rule("textbook"))),
    "defines 'lost'": lambda path: onnx.save(rule("textbook", ("MatMul(q,", "MatMul(lost,")), path),
    "is invalid: onnxruntime": lambda path: onnx.save(
        rule("textbook", ("float scale", "double scale")), path
    ),
    "cycle": lambda path: onnx.save(rule("textbook", ("MatMul(q, kt)", "MatMul(y, kt)")), path),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_bad_input_gets_one_line_and_leaves_the_output(cause, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    BAD_INPUTS[cause](source := tmp_path / "in" / "model.onnx")
    (output := tmp_path / "out.onnx").write_text("precious")
    before = contents(tmp_path)
    assert main([str(source), str(output)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["missing/out.onnx", "file/out.onnx", "folder"])
def test_unwritable_output(output, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    assert main([str(ENCODER), str(tmp_path / output)]) == 2
    assert "cannot write" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder"]


def test_output_elsewhere_stands_alone(tmp_path):
    source = with_external_data(tmp_path / "in" / "model.onnx")
    before = contents(source.parent)
    assert main([str(source), str(tmp_path / "out.onnx")]) == 0
    assert contents(source.parent) == before
    source.with_name("weights.bin").unlink()
    assert_is_fused(tmp_path / "out.onnx")


@pytest.mark.parametrize("location", ["model.onnx.data", "model.onnx_data", "out.onnx.data"])
@pytest.mark.parametrize("output", ["model.onnx", "out.onnx"])
def test_input_data_survives_any_clash_of_names(location, output, tmp_path):
    source = with_external_data(tmp_path / "model.onnx", location)
    data = (tmp_path / location).read_bytes()
    assert main([str(source), str(tmp_path / output)]) == 0
    assert (tmp_path / location).read_bytes() == data
    assert_is_fused(tmp_path / output)


def test_writing_over_the_input_copies_no_data(tmp_path):
    source = with_external_data(tmp_path / "model.onnx")
    assert main([str(source), str(source), "--verify"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "weights.bin"]
    assert_is_fused(source)


def test_writing_again_leaves_no_stale_data(tmp_path):
    source = with_external_data(tmp_path / "in" / "model.onnx")
    for _ in range(3):
        assert main([str(source), str(tmp_path / "out.onnx")]) == 0
        assert sorted(os.listdir(tmp_path)) == ["in", "out.onnx", "out.onnx.data"]
    assert_is_fused(tmp_path / "out.onnx")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx.data"])
def test_a_data_file_keeps_its_name_in_a_new_folder(name, link, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    with_external_data(source / "model.onnx", name)
    for number, path in enumerate(list(source.iterdir()) if link else ()):
        link(path.rename(tmp_path / str(number)), path)
    for flags in [], ["--layers"]:
        assert main([str(source), str(output), *flags]) == 0
        assert set(os.listdir(output)) == {"model.onnx", name}
        assert_is_fused(output / "model.onnx")


@pytest.mark.parametrize("suffix", [".onnxtxt", ".json", ".textproto"])
def test_an_output_that_is_named_as_text_is_refused(suffix, tmp_path, capsys):
    assert main([str(ENCODER), str(tmp_path / f"out{suffix}")]) == 2
    assert "stands for text" in capsys.readouterr().err
    assert contents(tmp_path) == {}


def test_a_result_that_outgrows_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_INLINE", 1000)
    assert main([str(ENCODER), str(tmp_path / "out.onnx")]) == 0
    assert (tmp_path / "out.onnx.data").exists()
    assert_is_fused(tmp_path / "out.onnx")


@pytest.mark.parametrize("is_in_place", [False, True])
def test_hugging_face_cache(is_in_place, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    with_external_data(snapshot / "model.onnx", "model.onnx_data")
    blobs.mkdir()
    for number, link in enumerate(list(snapshot.iterdir())):
        link.rename(blobs / str(number))
        link.symlink_to(f"../blobs/{number}")
    before, output = (
        contents(blobs),
        snapshot / "model.onnx" if is_in_place else tmp_path / "out.onnx",
    )
    assert main([str(snapshot / "model.onnx"), str(output), "--verify"]) == 0
    assert contents(blobs) == before
    assert_is_fused(output)


def test_a_full_disk_leaves_the_old_output(tmp_path, monkeypatch, capsys):
    source, output = with_external_data(tmp_path / "in" / "model.onnx"), tmp_path / "out.onnx"
    main([str(source), str(output)])
    before = contents(tmp_path)

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert main([str(source), str(output)]) == 2
    assert "No space left" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_folder_is_fused_and_the_rest_copied(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    with_external_data(source / "text_encoder" / "model.onnx")
    onnx.save(example("vision"), source / "vision.onnx")
    (source / "text_encoder" / "config.json").write_text("{}")
    assert main([str(source), str(output), "--verify", "--dim", "length=5"]) == 0
    written = sorted(path.relative_to(output).as_posix() for path in contents(output))
    assert written == [
        *(f"text_encoder/{n}" for n in ("config.json", "model.onnx", "model.onnx.data")),
        "vision.onnx",
    ]
    assert_is_fused(output / "text_encoder" / "model.onnx")


def test_one_bad_model_leaves_a_folder_unwritten(tmp_path):
    with_external_data(tmp_path / "in" / "a.onnx")
    (tmp_path / "in" / "b.onnx").touch()
    assert main([str(tmp_path / "in"), str(tmp_path / "out")]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.sweep
def test_large_model_is_streamed(tmp_path):
    rows, model = 5 * 2**23, rule("textbook")
    model.graph.node.append(onnx.helper.make_node("Gather", ["table", "ids"], ["looked_up"]))
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["B", 1])
    )
    model.graph.output.append(
        onnx.helper.make_tensor_value_info("looked_up", onnx.TensorProto.FLOAT, None)
    )
    table = model.graph.initializer.add(
        name="table", dims=[rows, 16], data_type=onnx.TensorProto.FLOAT
    )
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek(rows * 64 - 4)
        file.write(np.float32(7).tobytes())
    script = (
        "import sys; from onnx_sdpa_fuse.cli import main; main(sys.argv[1:]);"
        " print(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", script, tmp_path / "in.onnx", tmp_path / "out.onnx"]
    status = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert int(status.split("VmHWM:")[1].split()[0]) < 400 * 1024
    assert np.fromfile(tmp_path / "out.onnx.data", np.float32, offset=rows * 64 - 4) == [7]
    assert verify(tmp_path / "in.onnx", tmp_path / "out.onnx").passed
    (tmp_path / "out.onnx.data").unlink()


def test_a_new_weight_is_computed_as_it_is_written_to_the_data_file(tmp_path):
    model = loading.load(with_external_data(tmp_path / "in" / "model.onnx"))
    value = max(model.graph.initializers.values(), key=lambda each: each.const_value.size)
    halved = value.const_value.numpy().astype(np.float16)
    value.const_value = ConvertedTensor(value.const_value, ir.DataType.FLOAT16)
    saving.write(model, tmp_path / "out.onnx", "out.data")
    stored = loading.load(tmp_path / "out.onnx").graph.initializers[value.name].const_value
    assert stored.location == "out.data"
    np.testing.assert_array_equal(stored.numpy(), halved)


@pytest.mark.parametrize("flags", [[], ["--report"]])
def test_the_weights_of_the_input_are_never_written_to(flags, tmp_path, capsys):
    source = with_external_data(tmp_path / "model.onnx")
    before = contents(tmp_path)
    assert main([str(source), *flags, str(tmp_path / "weights.bin")]) == 2
    assert "holds the weights" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("flags", [[], ["--report"]])
def test_a_pipe_is_written_to_and_stays_one(flags, tmp_path):
    onnx.save(rule("textbook"), source := tmp_path / "in.onnx")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main([str(source), *flags, str(pipe)]) == 0
        assert b"Attention" in reader.read()
    assert pipe.is_fifo()


def test_a_folder_skips_nothing_silently(tmp_path, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    with_external_data(source / "model.onnx")
    (source / "model.onnx.data").write_bytes(
        bytes(10**5)
    )  # A leftover, named as new data would be.
    (source / "._model.onnx").write_bytes(b"attributes")
    (source / "broken").symlink_to("nowhere")
    (source / "loop").symlink_to(".")
    (tmp_path / "elsewhere").mkdir()
    onnx.save(example("encoder"), tmp_path / "elsewhere" / "LOUD.ONNX", format="protobuf")
    (source / "linked").symlink_to("../elsewhere")
    assert main([str(source), str(output), "--expect", "4"]) == 0
    shown = capsys.readouterr().out
    assert "Skipped broken" in shown
    assert "Skipped loop" in shown
    assert (output / "._model.onnx").read_bytes() == b"attributes"
    assert_is_fused(output / "model.onnx")
    assert b"Softmax" not in {
        n.op_type.encode()
        for n in onnx.load(output / "linked" / "LOUD.ONNX", "protobuf").graph.node
    }


def test_of_two_runs_on_one_output_the_later_leaves_the_other_whole(tmp_path, monkeypatch, capsys):
    source = with_external_data(tmp_path / "in" / "model.onnx")
    arguments, commit = [str(source), str(tmp_path / "out.onnx")], Staging.commit

    def after_another_run(self, **keywords):
        monkeypatch.setattr(Staging, "commit", commit)
        assert main(arguments) == 0
        commit(self, **keywords)

    monkeypatch.setattr(Staging, "commit", after_another_run)
    assert main(arguments) == 2
    assert "another run" in capsys.readouterr().err
    assert_is_fused(tmp_path / "out.onnx")


def test_termination_leaves_nothing_behind(tmp_path, monkeypatch):
    source = with_external_data(tmp_path / "in" / "model.onnx")
    monkeypatch.setattr(saving, "write_graph", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main([str(source), str(tmp_path / "out.onnx")])
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
