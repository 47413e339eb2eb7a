"""What a folder of models holds."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files.staging import real

# As optimum names a cache, or transformers' own exporter.
_CACHE_NAME = re.compile(r"(input\.|output\.)?(past_key_values|present|cache)\.(?P<cache>.+)")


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


class Caches(NamedTuple):
    """The type of each cache that a model takes, and of each that it only gives."""

    taken: dict[str, ir.DataType | None]
    given: dict[str, ir.DataType | None]


def caches_of(model: ir.Model) -> Caches:
    def types(values: Iterable[ir.Value]) -> dict[str, ir.DataType | None]:
        named = ((_CACHE_NAME.fullmatch(value.name or ""), value.dtype) for value in values)
        return {name["cache"]: dtype for name, dtype in named if name}

    taken, given = types(model.graph.inputs), types(model.graph.outputs)
    return Caches(taken, {cache: dtype for cache, dtype in given.items() if cache not in taken})


class CacheTypes:
    """The `present.0.key` of a first step is fed to another model as `past_key_values.0.key`.

    Models that feed only themselves, such as several precisions of one, may differ as they like.
    """

    def __init__(self) -> None:
        self._before: dict[str, Caches] = {}
        self._after: dict[str, Caches] = {}

    def add(self, name: str, before: Caches, after: Caches) -> None:
        self._before[name], self._after[name] = before, after

    def mismatches(self) -> list[str]:
        for name, before in self._before.items():
            beside = [each for each in self._before if Path(each).parent == Path(name).parent]
            for cache, old in before.given.items():
                takers = [each for each in beside if self._before[each].taken.get(cache) == old]
                new = self._after[name].given.get(cache)
                if takers and all(self._after[each].taken.get(cache) != new for each in takers):
                    return [
                        f"the cache '{cache}' would differ in type between {name} and {takers[0]}"
                    ]
        return []
