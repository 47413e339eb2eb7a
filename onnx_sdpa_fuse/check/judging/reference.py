"""The original model, and what it gives on the inputs of a check."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.judging.frame_masks import FrameMasks
from onnx_sdpa_fuse.check.judging.padding import TokenAxes
from onnx_sdpa_fuse.check.running.sessions import RunError, Session
from onnx_sdpa_fuse.check.running.stand_ins import runnable_original
from onnx_sdpa_fuse.check.samples.inputs import InputMaker
from onnx_sdpa_fuse.check.samples.trials import Request, Trial, run_trials, steady_the_noise
from onnx_sdpa_fuse.errors import UnmeasurableError
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.rewriting.analyses import analyses_of


class Reference:
    """Keeps its runs, so that several results can be held against them."""

    def __init__(
        self,
        path: Path,
        provider: Provider,
        dims: Mapping[str, int],
        inputs: Mapping[str, Array],
        folder: Path | None,
        scratch: Path,
    ) -> None:
        self.model: ir.Model = loading.load(path)
        functions.inline(self.model)
        self.provider, self.analyses = provider, analyses_of(self.model)
        self.maker = InputMaker(self.analyses, dims, inputs, folder)
        self.token_axes = TokenAxes(self.analyses, self.maker.interface)
        self.runnable = runnable_original(path, self.model, provider, scratch)
        self._scratch = scratch
        self._runs: dict[int | None, dict[tuple[Request, ...], list[Trial]]] = defaultdict(dict)

    @functools.cached_property
    def frame_masks(self) -> FrameMasks:
        return FrameMasks(self.analyses, self.provider, self._scratch)

    def trials(
        self, requests: Sequence[Request], capacity: int | None, *, steadies: bool = False
    ) -> list[Trial]:
        """One session lives at a time, so that a model that fills the device can be verified."""
        runs, self.maker.most_tokens = self._runs[capacity], capacity
        if (key := tuple(requests)) not in runs:
            session = self._session()
            if steadies:
                steady_the_noise(session, self.maker)
            earlier = [trial for each in runs.values() for trial in each]
            runs[key] = run_trials(session, self.maker, requests, earlier)
        return runs[key]

    def _session(self) -> Session:
        try:
            return Session(self.runnable.path, self.provider, exact=True, packs_weights=False)
        except RunError as error:
            raise UnmeasurableError(
                f"onnxruntime cannot load the original model: {error}"
            ) from error
