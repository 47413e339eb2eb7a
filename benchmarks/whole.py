"""Whole models beside the unfused model and the peers."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.running.sessions import attempt

from . import measure
from .measure import Row
from .subjects import SUBJECTS
from .variants import path_of

COMPILED, CAPTURED = "torch.compile", "layers no-guards"
_EVER_NEW = "right-padded anew"  # Each run has other lengths.


class Cell(NamedTuple):
    batch: int
    length: int
    padding: str = "unpadded"

    def __str__(self):
        return f"{self.batch}x{self.length}, {self.padding}"


class Group(NamedTuple):
    """Each variant runs all cells in one session."""

    subject: str
    cells: tuple[Cell, ...]
    variants: tuple[str, ...]
    dtype: str = "float16"
    has_cudnn: bool = True
    weighed: tuple[str, ...] = ()  # The variants whose peak memory is measured.

    def case(self, cell):
        return f"{self.subject} {self.dtype} {cell}" + ", cuDNN off" * (not self.has_cudnn)


def _cpu_groups():
    ours, text = ("unfused", "cpu", "cpu layers"), (Cell(2, 256), Cell(1, 16))
    padded = Cell(4, 256, "right-padded")
    return [
        Group("bert", (*text, padded), (*ours, "cpu layers skip-padding"), "float32"),
        Group("gpt2", text, ours, "float32"),
        Group("vit", (Cell(2, 197),), ours, "float32"),
    ]


def groups(provider):
    if provider != CUDA:
        return _cpu_groups()
    pair, skipping = ("unfused", "default"), "layers skip-padding"
    fixed = (*pair, "layers", "onnxscript")
    varying = (*fixed, "layers steady")
    full, short, padded = Cell(16, 512), Cell(1, 16), Cell(32, 512, "right-padded")
    others = Cell(32, 512, "left-padded"), Cell(32, 512, _EVER_NEW)
    peers = ("ort.transformers", COMPILED)
    return [
        Group("bert", (full, padded, *others), (*varying, skipping, "from float32", *peers)),
        Group("bert", (short,), (*varying, CAPTURED, *peers)),
        Group("bert-traced", (full, padded, short), (*varying, skipping, peers[0])),
        Group("bert", (full, padded), (*pair, "layers", "layers steady"), has_cudnn=False),
        Group("bert", (full,), (*pair, "layers"), "float32"),
        Group("modernbert", (padded,), (*varying, skipping, COMPILED)),
        Group("modernbert", (Cell(4, 2048), short), varying),
        Group("modernbert", (Cell(1, 4096), Cell(1, 8192)), (*pair, "layers"), weighed=pair),
        Group("gpt2", (Cell(8, 1024),), (*varying, *peers)),
        Group("gpt2", (Cell(8, 1024, "left-padded"), short), varying),
        Group("qwen3", (Cell(2, 2048),), (*varying, COMPILED)),
        Group("mpnet", (Cell(16, 384), Cell(32, 384, "right-padded")), (*varying, skipping)),
        Group("deberta", (full,), varying),
        Group("t5", (full,), varying),
        Group("vit", (Cell(64, 197),), (*fixed, *peers)),
        Group("whisper", (Cell(4, 1500),), (*fixed, *peers)),
        Group("swin", (Cell(64, 3136),), (*fixed, COMPILED)),
        Group("sam", (Cell(1, 4096),), fixed),
    ]


def needed(provider, wants):
    return [
        (group.subject, group.dtype, variant)
        for group in groups(provider)
        for variant in group.variants
        if variant != COMPILED and wants(group.subject, variant)
    ]


def _feed(group, cell):
    if signal := SUBJECTS[group.subject].signal:
        numbers = np.random.default_rng(0).standard_normal((cell.batch, *signal[1]), np.float32)
        return {signal[0]: numbers.astype(group.dtype)}
    return measure.text_feed(*cell)


class Exported:
    """`bound` gives a run on the device's memory, a way to change an input, and the output."""

    def __init__(self, path, provider, is_captured=False):
        settings = {"enable_cuda_graph": 1} if is_captured else {}
        self._session = measure.open_session(path, provider, **settings)

    def bound(self, feed):
        session = self._session
        binding = session.binding(feed, {})

        def run(options=None):
            attempt(lambda: session.native.run_with_iobinding(binding, options))
            binding.synchronize_outputs()

        run(measure.uncaptured())
        binding.bind_ortvalue_output(session.outputs[0], output := binding.get_outputs()[0])
        return run, lambda name, array: binding.kept_alive[name].update_inplace(array), output.numpy


class _Compiled:
    def __init__(self, group):
        module = SUBJECTS[group.subject].export(getattr(torch, group.dtype)).module.cuda()
        self._module = torch.compile(module, mode="reduce-overhead", dynamic=False)
        for cell in group.cells:
            run, *_ = self.bound(_feed(group, cell))
            for _ in range(3):  # It compiles, warms up, and then captures.
                run()

    def bound(self, feed):
        inputs = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}

        @torch.no_grad()
        def run():
            output = self._module(list(inputs.values()))
            torch.cuda.synchronize()
            return output

        def update(name, array):
            inputs[name].copy_(torch.from_numpy(array))

        return run, update, lambda: run().cpu().numpy()


def _with_new_masks(run, update, cell):
    random = np.random.default_rng(0)
    masks = iter([measure.token_mask(*cell, random) for _ in range(200)])
    return lambda: (update("attention_mask", next(masks)), run())


def _peak_mib(path, feed, provider):
    before = measure.used_mib(provider)
    run = measure.open_session(path, provider, **provider.timing_options).bound(feed)
    for _ in range(3):  # From its second run on, onnxruntime allocates by a plan.
        run()
    return measure.used_mib(provider) - before


def _cell_rows(group, cell, runners, paths, provider):
    feed, runs, outputs = _feed(group, cell), {}, {}
    for variant, runner in runners.items():
        try:
            run, update, result = runner.bound(feed)
            for _ in range(3):
                run()
        except FuseError as error:
            yield Row("models", group.case(cell), variant, note=measure.brief(error))
            continue
        outputs[variant] = result()
        runs[variant] = _with_new_masks(run, update, cell) if cell.padding == _EVER_NEW else run
    for variant, time in measure.in_turns(runs).items():
        row = Row("models", group.case(cell), variant, time)
        row.error = measure.error_of(
            outputs["unfused"], outputs[variant], feed.get("attention_mask")
        )
        if variant in group.weighed:
            row.peak_mib = _peak_mib(paths[variant], feed, provider)
        if provider == CUDA and variant != "unfused" and cell in group.cells[:2]:
            row.kernels = measure.launches_of(runs[variant])
        yield row


def _prepared(folder, provider, group):
    measure.set_cudnn(group.has_cudnn)
    paths = {each: path_of(folder, group.subject, group.dtype, each) for each in group.variants}
    runners, failures = {}, []
    for variant, path in paths.items():
        try:
            runners[variant] = (
                _Compiled(group)
                if variant == COMPILED
                else Exported(path, provider, variant == CAPTURED)
            )
        except FuseError as error:
            failures += [
                Row("models", group.case(cell), variant, note=measure.brief(error))
                for cell in group.cells
            ]

    def rows():
        yield from failures
        for cell in group.cells:
            yield from _cell_rows(group, cell, runners, paths, provider)

    return rows


def run(folder, provider, wants):
    chosen = (
        group._replace(
            variants=tuple(filter(functools.partial(wants, group.subject), group.variants))
        )
        for group in groups(provider)
    )
    jobs = [(folder, provider, group) for group in chosen if group.variants]
    return measure.side_by_side(_prepared, jobs)
