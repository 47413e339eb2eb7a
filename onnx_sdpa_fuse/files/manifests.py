"""The `export.json` in which transformers' exporter lists the inputs of each model of a folder.

transformers drops an argument that is not listed there, so an input that a model gains must be.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.files.settings import read_settings

NAME = "export.json"


class Manifests:
    """Collects the changes to the manifests of one folder, and of the folders in it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._changed: dict[Path, dict[str, Any]] = {}

    def add_inputs(self, model: Path, inputs: list[ir.Value]) -> None:
        """List new inputs of the file `model`, if a manifest beside it describes that file."""
        path = model.with_name(NAME)
        with contextlib.suppress(UnprovenError):  # Then it is no manifest, and is only copied.
            manifest = self._changed.get(path) or read_settings(self._root / path)
            for arguments in _arguments_of(manifest, model.name) if inputs else ():
                arguments |= {each.name: _described(each) for each in inputs}
                self._changed[path] = manifest

    def texts(self) -> dict[Path, str]:
        return {path: json.dumps(each, indent=2) + "\n" for path, each in self._changed.items()}


def _section(parent: object, key: str) -> dict[str, Any]:
    found = parent.get(key) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}


def _arguments_of(manifest: dict[str, Any], file: str) -> list[dict[Any, Any]]:
    components = _section(manifest, "components").values()
    own = (each for each in components if isinstance(each, dict) and each.get("file") == file)
    return [found for each in own if (found := _section(_section(each, "metadata"), "kwargs"))]


def _described(value: ir.Value) -> dict[str, Any]:
    """A manifest holds the shape of a sample, in which a size that varies may be 1."""
    assert value.shape is not None and value.dtype is not None
    shape = [size if isinstance(size, int) else 1 for size in value.shape]
    return {"rank": len(shape), "shape": shape, "dtype": value.dtype.numpy().name}
