"""Inputs that are no ONNX yet, and how to export them."""

import re
import shlex
from pathlib import Path

from onnx_sdpa_fuse.errors import FuseError

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NAME_ON_THE_HUB = re.compile(r"[\w.-]+(/[\w.-]+)?")


def check_is_exported(path: Path) -> None:
    """Raise a `FuseError` that says how to export `path`, if it is a checkpoint or names one."""
    if path.is_dir():
        suffixes = {each.suffix.lower() for each in path.rglob("*")}
        if ".onnx" not in suffixes and not suffixes.isdisjoint(_SUFFIXES):
            raise _needs_exporting(f"{path} holds a checkpoint, and no ONNX file", path)
    elif path.is_file() and path.suffix == ".safetensors":
        raise _needs_exporting(f"{path} is a checkpoint, and no ONNX file", path.parent)
    elif not path.exists() and path.suffix != ".onnx" and _NAME_ON_THE_HUB.fullmatch(str(path)):
        problem = f"there is no file or folder {path}. It may be a model's name on Hugging Face"
        raise _needs_exporting(problem, path)


def _needs_exporting(problem: str, model: Path) -> FuseError:
    task = " --task TASK" if model.exists() else ""
    return FuseError(
        f"{problem}. Export it first, in a venv of its own: pip install 'optimum-onnx[onnxruntime]'"
        f" && optimum-cli export onnx --model {shlex.quote(str(model))}{task} exported"
    )
