"""Whole models beside the unfused model and the peers."""

import statistics
from typing import NamedTuple

import numpy as np

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.runtime.benchmark import median_milliseconds, milliseconds
from onnx_sdpa_fuse.runtime.sessions import CUDA

from . import measure
from .measure import Row
from .variants import path_of

PEERS = ("onnxscript", "ort.transformers", "torch opset 23")
_IMAGES = {"vit": ("pixel_values", (3, 224, 224)), "whisper": ("input_features", (80, 3000))}


class Cell(NamedTuple):
    batch: int
    length: int
    padding: str = "unpadded"
    new_lengths: tuple[int, ...] = ()  # If given, each is run once after `length` has warmed up.

    def __str__(self):
        if self.new_lengths:
            lengths = f"{min(self.new_lengths)}-{max(self.new_lengths)}"
            return f"{self.batch}x{lengths} never seen, {self.padding}"
        return f"{self.batch}x{self.length}, {self.padding}"


class Group(NamedTuple):
    """Each variant runs all cells in one session. The first is checked, and its memory taken."""

    subject: str
    cells: tuple[Cell, ...]
    variants: tuple[str, ...]
    dtype: str = "float16"
    has_cudnn: bool = True
    has_one_stream: bool = False

    def case(self, cell):
        notes = ", cuDNN off" * (not self.has_cudnn) + ", one stream" * self.has_one_stream
        return f"{self.subject} {self.dtype} {cell}{notes}"


def _text_cells(batch, length):
    return Cell(batch, length), Cell(batch, length, "left-padded"), Cell(1, 16)


def groups(provider):
    if provider != CUDA:
        cells = {"bert": _text_cells(2, 256), "gpt2": _text_cells(2, 256), "vit": (Cell(2, 197),)}
        return [
            Group(name, each, ("unfused", "fused for cpu"), "float32")
            for name, each in cells.items()
        ]
    ours = ("unfused", "fused", "fused steady")
    encoders = (*ours, *PEERS, "fused steady + onnxscript", "torch opset 23 + fused")
    bert, gpt2, llama = _text_cells(16, 512), _text_cells(8, 1024), _text_cells(2, 2048)
    bert += (Cell(16, 512, "right-padded"), Cell(16, 301, "left-padded"))
    unseen = Cell(16, 512, "right-padded", tuple(range(507, 300, -29)))
    vit = (Cell(64, 197), Cell(1, 197))
    return [
        Group("bert", bert, encoders),
        Group("bert", (unseen,), ("unfused", "fused", *PEERS)),
        Group("vit", vit, tuple(each for each in encoders if each != "fused")),
        Group("whisper", (Cell(4, 1500),), tuple(each for each in encoders if each != "fused")),
        Group("gpt2", gpt2, (*ours, *PEERS)),
        Group("llama", llama, (*ours, *PEERS)),
        Group("long", (Cell(1, 16384),), ours[:2]),
        *(
            Group(name, cells, ours, has_cudnn=False)
            for name, cells in (("bert", bert), ("gpt2", gpt2))
        ),
        Group("bert", bert[:1], ours[:2], has_one_stream=True),
        Group("vit", vit, ours[::2], has_cudnn=False),
        *(
            Group(name, cells, ours[:2], "float32")
            for name, cells in (("bert", bert), ("gpt2", gpt2), ("vit", vit))
        ),
    ]


def needed(provider):
    return [(g.subject, g.dtype, variant) for g in groups(provider) for variant in g.variants]


def _feed(group, cell, length):
    random = np.random.default_rng(0)
    if group.subject in _IMAGES:
        name, shape = _IMAGES[group.subject]
        return {name: random.standard_normal((cell.batch, *shape), np.float32).astype(group.dtype)}
    return {
        "input_ids": random.integers(0, 8000, (cell.batch, length)),
        "attention_mask": measure.token_mask(cell.batch, length, cell.padding),
    }


def _time(session, group, cell):
    repeated = median_milliseconds(session.bound(_feed(group, cell, cell.length)))
    firsts = [
        milliseconds(session.bound(_feed(group, cell, length))) for length in cell.new_lengths
    ]
    return statistics.mean(firsts) if firsts else repeated


def _rows(path, group, variant, expected, provider):
    before = measure.used_mib(provider)
    session = measure.open_session(path, provider, group.has_one_stream)
    for cell in group.cells:
        row, feed = Row("models", group.case(cell), variant), _feed(group, cell, cell.length)
        row.milliseconds = _time(session, group, cell)
        if cell is group.cells[0]:
            row.peak_mib = measure.used_mib(provider) - before or None
            row.kernels = "" if variant == "unfused" else measure.kernels_of(path, feed, provider)
        output = next(iter(session.run(feed).values()))
        row.error = measure.error_of(
            expected.setdefault(cell, output), output, feed.get("attention_mask")
        )
        yield row


def run(folder, provider):
    for group in groups(provider):
        measure.set_cudnn(group.has_cudnn)
        expected = {}
        for variant in group.variants:
            path = path_of(folder, group.subject, group.dtype, variant)
            try:
                measure.check_made(path)
                yield from _rows(path, group, variant, expected, provider)
            except FuseError as error:
                yield Row("models", group.case(group.cells[0]), variant, note=measure.brief(error))
    measure.set_cudnn(True)
