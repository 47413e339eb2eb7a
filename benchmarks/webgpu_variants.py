"""Each model of `webgpu_models` in float16: converted alone, by this tool, and by its peers."""

import concurrent.futures
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from . import seeded
from .today_by_hand import stack_by_hand

EXPORTED, BY_HAND = "float16 export", "by hand"
_MICROSOFT = "com.microsoft"
# As onnxruntime's optimiser calls each type of model.
_FAMILIES = {"llama": "gpt2", "bert": "bert", "dinov2": "vit", "whisper": "bart"}


class Variant(NamedTuple):
    name: str
    path: Path
    only_for: str | None = None  # "prompt" or "step", if it does not serve both.
    is_captured: bool = False


def _ours(source, path, settings):
    flags, seconds = settings
    command = [sys.executable, "-m", "onnx_sdpa_fuse", source, path, "--device", "webgpu"]
    done = subprocess.run(command + flags.split(), capture_output=True, text=True, timeout=seconds)
    if not path.exists():
        raise RuntimeError(done.stdout + done.stderr)


def _save_in_float16(model, path, config):
    """A decoder's cache becomes float16 too."""
    kept = ["logits"] if config["model_type"] == "llama" else True
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=kept)
    model.save_model_to_file(str(path))


def _converted(source, path, config):
    from onnxruntime.transformers.onnx_model import OnnxModel

    _save_in_float16(OnnxModel(onnx.load(source)), path, config)


def _optimised(source, path, config):
    from onnxruntime.transformers.optimizer import optimize_model

    heads = config.get("num_attention_heads") or config["encoder_attention_heads"]
    width = config.get("hidden_size") or config["d_model"]
    model = optimize_model(str(source), _FAMILIES[config["model_type"]], heads, width, opt_level=0)
    if all(each.domain != _MICROSOFT for each in model.model.opset_import):
        model.model.opset_import.add(domain=_MICROSOFT, version=1)  # It adds this only on saving.
    _save_in_float16(model, path, config)


def _by_hand(checkpoint, path, capacity):
    ir.save(stack_by_hand(checkpoint, ir.DataType.FLOAT16, capacity), path)


def _filled(export, path, _):
    onnx.save(seeded.load_filled(export), path)


def _make(write, source, path, settings):
    """Peers fail on some models, and a flag may be refused. The reason is kept as the result."""
    try:
        write(source, path, settings)
    except Exception as error:
        path.with_suffix(".error").write_text(f"{type(error).__name__}: {error}")


def make_variants(folder, source, checkpoint, seconds):
    """Write them beside `source`, the float32 export. `folder` holds transformers' own exports."""
    config, variants, making = checkpoint.config, [], []

    def add(name, write, origin, settings=None, only_for=None):
        path = source.with_name(f"{len(variants)}.onnx")
        variants.append(Variant(name, path, only_for))
        making.append((write, origin, path, settings))

    def also_captured():
        variants.append(Variant(f"{variants[-1].name}, captured", variants[-1].path, "step", True))

    add(EXPORTED, _converted, source, config)
    add("fast", _ours, source, ("--fast", seconds))
    if config["model_type"] == "llama":
        capacity = config["max_position_embeddings"]
        add("fast shared-cache", _ours, source, (f"--fast --shared-cache {capacity}", seconds))
        also_captured()
        add(BY_HAND, _by_hand, checkpoint, capacity)
        also_captured()
        add("ort_fusions", _filled, folder / "prefill.onnx.xz", only_for="prompt")
        add("ort_fusions", _filled, folder / "decode.onnx.xz", only_for="step")
    else:
        add("fast, attention written out", _ours, source, ("--fast --target attention", seconds))
        add("ort_fusions", _filled, folder / "whole.onnx.xz")
    add("ort.transformers", _optimised, source, config)
    # This tool runs in processes of its own, while the others take turns in this one.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.map(lambda job: _make(*job), [job for job in making if job[0] is _ours])
        for job in (job for job in making if job[0] is not _ours):
            _make(*job)
    return variants
