"""Write models beside their destination, and move them into place only when all is well."""

import contextlib
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading

logger = logging.getLogger(__name__)
_CHUNK = 2**24
# Large tensors start on a boundary that every system can map into memory.
_ALIGNMENT = 2**16


def write(model: ir.Model, path: Path, data_name: str) -> bool:
    """Write `model`, streaming external and new weights into `data_name`, and say if it has any."""
    has_data = bool(loading.external_tensors(model))
    if has_data:
        with (path.parent / data_name).open("wb") as data:
            for tensor, put in loading.slots(model):
                if isinstance(tensor, ir.ExternalTensor | ir.LazyTensor):
                    put(loading.relocated(tensor, path.parent, data_name, _append(tensor, data)))
    _write_graph(model, path)
    return has_data


def _write_graph(model: ir.Model, path: Path) -> None:
    onnx.save(ir.serde.serialize_model(model), path, format="protobuf")


def _append(tensor: ir.ExternalTensor | ir.LazyTensor, data: BinaryIO) -> int:
    data.write(bytes(-data.tell() % (_ALIGNMENT if tensor.nbytes > _ALIGNMENT else 16)))
    offset = data.tell()
    if isinstance(tensor, ir.LazyTensor):
        tensor.tofile(data)
        return offset
    with open(tensor.path, "rb") as source:
        source.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK):
            data.write(source.read(min(_CHUNK, tensor.nbytes - start)))
    if data.tell() != offset + tensor.nbytes:
        raise FuseError(f"the data file {tensor.path} shrank while it was read")
    return offset


class Staging:
    """Files that appear at their destinations on `commit`, and otherwise not at all."""

    def __init__(self, scratch: Path, cleanup: contextlib.ExitStack) -> None:
        self._scratch, self._cleanup = scratch, cleanup
        self._moves: list[tuple[Path, Path]] = []
        self._superseded: set[Path] = set()

    def _place_for(self, destination: Path) -> Path:
        if destination.is_dir():
            raise FuseError(f"cannot write {destination}: it is a folder")
        return Path(tempfile.mkdtemp(dir=self._scratch)) / destination.name

    def add_model(self, model: ir.Model, source: Path, destination: Path) -> Path:
        """Stage `model`, and return the path from which it can be loaded until `commit`."""
        logger.info("Writing %s", destination)
        tensors, folder = loading.external_tensors(model), destination.absolute().parent.resolve()
        sources = {Path(tensor.path) for tensor in tensors}
        is_in_place = source.absolute().parent.resolve() / source.name == folder / destination.name
        has_new = any(isinstance(tensor, ir.LazyTensor) for tensor, _ in loading.slots(model))
        if (
            is_in_place
            and not has_new
            and {Path(tensor.base_dir) for tensor in tensors} == {folder}
        ):
            return self._add_graph(model, destination)
        staged = self._place_for(destination)
        # A data file that exists is never written to: until the last rename, a model needs it.
        data_name = _unused_data_name(destination, sources)
        if write(model, staged, data_name):
            self._moves.append((staged.with_name(data_name), destination.with_name(data_name)))
        self._moves.append((staged, destination))
        self._superseded |= _own_data_files(destination)
        return staged

    def _add_graph(self, model: ir.Model, destination: Path) -> Path:
        """No weight changes, so a model that replaces itself goes on using its data files."""
        staged = destination.with_name(f"{self._scratch.name}-{destination.name}")
        self._cleanup.callback(staged.unlink, missing_ok=True)
        _write_graph(model, staged)
        self._moves.append((staged, destination))
        return staged

    def add_copy(self, source: Path, destination: Path) -> None:
        staged = self._place_for(destination)
        shutil.copyfile(source, staged)
        self._moves.append((staged, destination))

    def add_text(self, text: str, destination: Path) -> None:
        staged = self._place_for(destination)
        staged.write_text(text, encoding="utf-8")
        self._moves.append((staged, destination))

    def commit(self, spared: Collection[Path] = ()) -> None:
        """Data files of replaced models are removed, but for those in `spared`."""
        for staged, destination in self._moves:
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
            if destination.is_file() and not destination.is_symlink():
                shutil.copymode(destination, staged)
            destination.parent.mkdir(parents=True, exist_ok=True)
        for staged, destination in self._moves:
            staged.replace(destination)
        for path in self._superseded.difference(spared):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Staging]:
    """Stage on the file system of `destination`, where a rename is atomic."""
    folder = destination if destination.is_dir() else destination.absolute().parent
    try:
        with contextlib.ExitStack() as cleanup:
            scratch = tempfile.TemporaryDirectory(prefix=".onnx-fuse-sdpa-", dir=folder)
            yield Staging(Path(cleanup.enter_context(scratch)), cleanup)
    except OSError as error:
        raise FuseError(f"cannot write {destination}: {error.strerror or error}") from error


def _unused_data_name(destination: Path, sources: set[Path]) -> str:
    # optimum and transformers.js look for "_data"; keep to it where the input did.
    suffix = "_data" if any(source.name.endswith("_data") for source in sources) else ".data"
    names = (f"{destination.name}{f'.{n}' if n else ''}{suffix}" for n in itertools.count())
    return next(name for name in names if not os.path.lexists(destination.with_name(name)))


def _own_data_files(destination: Path) -> set[Path]:
    """The data files of the model that `destination` holds now, as far as they are named for it."""
    pattern = re.compile(re.escape(destination.name) + r"(\.\d+)?[._]data")
    folder = destination.absolute().parent
    if not folder.is_dir() or not any(pattern.fullmatch(each.name) for each in folder.iterdir()):
        return set()
    try:
        paths = {
            Path(tensor.path) for tensor in loading.external_tensors(loading.load(destination))
        }
    except FuseError:
        return set()
    return {
        path for path in paths if pattern.fullmatch(path.name) and path.parent == folder.resolve()
    }
