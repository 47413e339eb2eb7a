"""Whole models beside the unfused model and the peers."""

from typing import NamedTuple

import numpy as np

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.check.sessions import CUDA

from . import measure
from .measure import Row
from .variants import PEERS, path_of

_IMAGES = {"vit": ("pixel_values", (3, 224, 224)), "whisper": ("input_features", (80, 3000))}


class Cell(NamedTuple):
    batch: int
    length: int
    padding: str = "unpadded"

    def __str__(self):
        return f"{self.batch}x{self.length}, {self.padding}"


class Group(NamedTuple):
    """Each variant runs all cells in one session. The first gives its memory and kernels."""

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
    vit = (Cell(64, 197), Cell(1, 197))
    return [
        Group("bert", bert, encoders),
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


def _feed(group, cell):
    random = np.random.default_rng(0)
    if group.subject in _IMAGES:
        name, shape = _IMAGES[group.subject]
        return {name: random.standard_normal((cell.batch, *shape), np.float32).astype(group.dtype)}
    return measure.text_feed(*cell)


def _opened(path, group, variant, provider):
    """A session, with its peak memory and its kernels on the first cell."""
    measure.check_made(path)
    feed, before = _feed(group, group.cells[0]), measure.used_mib(provider)
    session = measure.open_session(path, provider, group.has_one_stream)
    run = session.bound(feed)
    for _ in range(3):  # From its second run on, onnxruntime allocates by a plan.
        run()
    peak = measure.used_mib(provider) - before or None
    kernels = "" if variant == "unfused" else measure.kernels_of(path, feed, provider)
    return session, {"peak_mib": peak, "kernels": kernels}


def _cell_rows(group, cell, sessions, details):
    feed, outputs = _feed(group, cell), {}
    for variant, session in sessions.items():
        try:
            outputs[variant] = next(iter(session.run(feed).values()))
        except FuseError as error:
            yield Row("models", group.case(cell), variant, note=measure.brief(error))
    times = measure.in_turns({variant: sessions[variant].bound(feed) for variant in outputs})
    for variant, output in outputs.items():
        error = measure.error_of(outputs["unfused"], output, feed.get("attention_mask"))
        extra = details[variant] if cell == group.cells[0] else {}
        yield Row("models", group.case(cell), variant, times[variant], error=error, **extra)


def _group_rows(folder, group, provider):
    sessions, details = {}, {}
    for variant in group.variants:
        path = path_of(folder, group.subject, group.dtype, variant)
        try:
            sessions[variant], details[variant] = _opened(path, group, variant, provider)
        except FuseError as error:
            yield Row("models", group.case(group.cells[0]), variant, note=measure.brief(error))
    for cell in group.cells:
        yield from _cell_rows(group, cell, sessions, details)


def run(folder, provider):
    for group in groups(provider):
        measure.set_cudnn(group.has_cudnn)
        yield from _group_rows(folder, group, provider)
    measure.set_cudnn(True)
