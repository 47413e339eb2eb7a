"""What a folder of models holds."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files.staging import real


@dataclass
class Listing:
    """Paths relative to the folder."""

    models: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # Whatever is not fused, and might seem to be.


def listing(folder: Path) -> Listing:
    found = Listing()
    _walk(folder, Path(), {real(folder)}, found)
    if not found.models:
        raise FuseError(f"{folder} is a folder without any .onnx file")
    return found


def _walk(root: Path, relative: Path, ancestors: set[Path], found: Listing) -> None:
    for name in sorted(os.listdir(root / relative)):
        entry, path = relative / name, root / relative / name
        if name == ".git":
            found.notices.append(f"Skipped {entry}: it is a repository's history.")
        elif os.path.isdir(path) and real(path) in ancestors:
            found.notices.append(f"Skipped {entry}: it links back to a folder that holds it.")
        elif os.path.isdir(path):
            _walk(root, entry, ancestors | {real(path)}, found)
        elif not os.path.isfile(path):
            if _is_model(entry):
                raise FuseError(f"cannot read {path}: it is a broken link, or not a file")
            found.notices.append(f"Skipped {entry}: it is a broken link, or not a file.")
        else:
            (found.models if _is_model(entry) else found.others).append(entry)
            if entry.suffix.lower() == ".ort":
                found.notices.append(f"Copied {entry} unfused: it is in onnxruntime's own format.")


def _is_model(path: Path) -> bool:
    """macOS keeps a file's attributes in another, named with "._" in front."""
    return path.suffix.lower() == ".onnx" and not path.name.startswith("._")


class CacheTypes:
    """One model's `present.0.key` is fed to another as `past_key_values.0.key`."""

    def __init__(self) -> None:
        self._models: dict[tuple[Path, str], dict[ir.DataType | None, str]] = defaultdict(dict)

    def add(self, name: str, model: ir.Model) -> None:
        for value in (*model.graph.inputs, *model.graph.outputs):
            if found := re.fullmatch(r"(?:present|past_key_values)\.(.+)", value.name or ""):
                self._models[Path(name).parent, found[1]].setdefault(value.dtype, name)

    def mismatches(self) -> list[str]:
        return [
            f"the cache '{cache}' would differ in type between {' and '.join(names.values())}"
            for (_, cache), names in self._models.items()
            if len(names) > 1
        ][:1]
