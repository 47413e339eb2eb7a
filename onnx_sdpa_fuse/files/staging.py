"""Write files beside their destination, and move them into place only when all is well."""

import contextlib
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.graph.tensors import slots

logger = logging.getLogger(__name__)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def scratch_prefix(process: int | None = None) -> str:
    """Return how the scratch files of a process start, so that they can be found if it dies."""
    return f".onnx-fuse-sdpa-{process or os.getpid()}-"


def _entry(path: Path) -> Path:
    """Where `path` stands in its folder. A link there is replaced, not followed."""
    return real(path.absolute().parent) / path.name


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, which is written to and never replaced."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


class Staging:
    """Files that appear at their destinations on `commit`, and otherwise not at all."""

    def __init__(self, scratch: Path, cleanup: contextlib.ExitStack, taken: Iterable[Path]) -> None:
        """`taken`: the destinations that no new data file may be named as."""
        self._scratch, self._cleanup = scratch, cleanup
        self._taken = {str(path).casefold() for path in taken}
        self._moves: list[tuple[Path, Path]] = []
        self._new_data: dict[Path, Path] = {}  # Each data file, and its model.
        self._reused: set[Path] = set()  # Those that take the place of a replaced model's.
        self._models: list[Path] = []

    def _place_for(self, destination: Path) -> Path:
        if destination.is_dir():
            raise FuseError(f"cannot write {destination}: it is a folder")
        return Path(tempfile.mkdtemp(dir=self._scratch)) / "staged.onnx"

    def add_model(
        self, model: ir.Model, source: Path, data_files: set[Path], destination: Path
    ) -> Path:
        """Stage `model`, read from `source` and its `data_files`. Returns its path for now."""
        logger.info("Writing %s", destination)
        if _entry(source) == _entry(destination) and _can_keep_its_data(model, destination):
            return self._add_graph(model, destination)
        staged = self._place_for(destination)
        old_names = loading.data_names(model)
        data = self._data_paths(destination, old_names, data_files)
        has_only_new = bool(data_files) and not loading.data_files(model)
        if saving.write(model, staged, data[0].name, wants_data=has_only_new, chunks=len(data)):
            if is_stream(destination):
                raise FuseError(
                    f"cannot write {destination}: the model needs a data file beside it"
                )
            self._moves += [(staged.with_name(each.name), each) for each in data]
            self._new_data |= dict.fromkeys(data, destination)
        self._moves.append((staged, destination))
        self._models.append(destination)
        return staged

    def _add_graph(self, model: ir.Model, destination: Path) -> Path:
        """No weight changes, so a model that replaces itself goes on using its data files."""
        staged = destination.with_name(f"{self._scratch.name}-{len(self._moves)}.onnx")
        self._cleanup.callback(staged.unlink, missing_ok=True)
        saving.write_graph(model, staged)
        self._moves.append((staged, destination))
        return staged

    def _data_paths(self, destination: Path, old_names: set[str], sources: set[Path]) -> list[Path]:
        """Return the usual paths if they are free or the replaced model's, else numbered ones."""
        # optimum and transformers.js look for "_data"; keep to it where the input did.
        suffix = "_data" if any(name.endswith("_data") for name in old_names) else ".data"
        # The input's own data files are not copied, so their names are free.
        taken = self._taken - {str(destination.parent / name).casefold() for name in old_names}
        replaced = _own_data_files(destination) - sources
        name, count = _as_text(destination), _chunk_count(old_names)

        def paths(stem: str) -> list[Path]:
            return list(map(destination.with_name, saving.chunk_names(stem + suffix, count)))

        def is_free(path: Path, may_replace: bool) -> bool:
            is_replaced = may_replace and _entry(path) in replaced
            return str(path).casefold() not in taken and (is_replaced or not os.path.lexists(path))

        if all(is_free(each, may_replace=True) for each in paths(name)):
            self._reused.update(each for each in paths(name) if _entry(each) in replaced)
            return paths(name)
        numbered = (paths(f"{name}.{number}") for number in itertools.count(1))
        return next(e for e in numbered if all(is_free(path, may_replace=False) for path in e))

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
        superseded = {path for model in self._models for path in _own_data_files(model)}
        self._claim_data_names()
        for staged, destination in self._moves:
            _move(staged, destination)
        for path in superseded.difference(spared, map(_entry, self._new_data)):
            path.unlink(missing_ok=True)

    def _claim_data_names(self) -> None:
        put_aside: set[Path] = set()
        with contextlib.ExitStack() as claims:
            for path, model in self._new_data.items():
                try:
                    if path not in self._reused:
                        path.touch(exist_ok=False)
                        claims.callback(path.unlink)
                    elif model not in put_aside:  # The old one goes first, as it would misread it.
                        claims.callback(model.replace(self._place_for(model)).replace, model)
                        put_aside.add(model)
                except (FileExistsError, FileNotFoundError) as error:
                    raise FuseError(f"cannot write {path}: another run just wrote it") from error
            claims.pop_all()


@contextlib.contextmanager
def staging(destination: Path, taken: Iterable[Path] = ()) -> Iterator[Staging]:
    """Stage on the file system of `destination`, where a rename is atomic."""
    folder = destination if os.path.isdir(destination) else destination.absolute().parent
    try:
        with contextlib.ExitStack() as cleanup:
            scratch = tempfile.TemporaryDirectory(
                prefix=scratch_prefix(), dir=None if is_stream(destination) else folder
            )
            yield Staging(Path(cleanup.enter_context(scratch)), cleanup, taken)
    except OSError as error:
        raise FuseError(f"cannot write {destination}: {error.strerror or error}") from error


def _move(staged: Path, destination: Path) -> None:
    if is_stream(destination):
        with staged.open("rb") as source, destination.open("wb") as stream:
            shutil.copyfileobj(source, stream)
    else:
        staged.replace(destination)


def _as_text(path: Path) -> str:
    """A model names its data file in UTF-8, which a file's name need not be."""
    return path.name.encode(errors="ignore").decode()


def _chunk_count(data_names: set[str]) -> int:
    """A page asks for as many chunks as it was told of, so a result keeps their number."""
    count = len(data_names)
    first = min(data_names, key=len, default="")
    is_chunked = first.endswith("_data") and data_names == set(saving.chunk_names(first, count))
    return count if is_chunked else 1


def _can_keep_its_data(model: ir.Model, destination: Path) -> bool:
    has_new = any(isinstance(tensor, ir.LazyTensor) for tensor, _ in slots(model))
    folders = {Path(tensor.base_dir) for tensor in loading.external_tensors(model)}
    return folders == {_entry(destination).parent} and not has_new


def _own_data_files(destination: Path) -> set[Path]:
    """The data files of the model that `destination` holds now, as far as they are named for it."""
    pattern = re.compile(re.escape(_as_text(destination)) + r"(\.\d+)?[._]data(_\d+)?")
    folder = _entry(destination).parent
    if not destination.is_file() or not any(map(pattern.fullmatch, os.listdir(folder))):
        return set()
    try:
        paths = loading.data_files(loading.load(destination))
    except FuseError:
        return set()
    return {path for path in paths if pattern.fullmatch(path.name) and path.parent == folder}
