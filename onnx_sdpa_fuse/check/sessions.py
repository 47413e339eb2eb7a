"""onnxruntime sessions on the best provider that works here."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.graph.tensors import Array

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
Feed: TypeAlias = dict[str, Array]
ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model
_FATAL_ONLY = 4
_PROBE = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Relu(x)}'


class RunError(FuseError):
    """onnxruntime could not load a model, or run it on some inputs."""


def onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise FuseError(
            "verifying and benchmarking need onnxruntime: install this package's extra"
            " 'onnx-sdpa-fuse[gpu]', or 'onnx-sdpa-fuse[cpu]'"
        ) from error


@functools.cache
def best_provider() -> str:
    """onnxruntime-gpu lists CUDA even where there is no GPU or driver, so try it."""
    if CUDA in onnxruntime().get_available_providers():
        with contextlib.suppress(RunError):
            probe = onnx.parser.parse_model(_PROBE).SerializeToString()
            return str(Session(probe, CUDA).native.get_providers()[0])
    return CPU


def provider_name(provider: str) -> str:
    return "CUDA" if provider == CUDA else "the CPU"


def as_file(source: ModelSource, scratch: Path, name: str) -> Path:
    """onnxruntime reads a model above 2 GiB only from a file."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    model = source.clone() if isinstance(source, ir.Model) else ir.serde.deserialize_model(source)
    path = scratch / f"{name}.onnx"
    if not loading.external_tensors(model):
        ir.save(model, path, external_data=f"{name}.data", size_threshold_bytes=2**16)
    else:
        saving.write(model, path, f"{name}.data")
    return path


def attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        raise RunError(" ".join(str(error).split())) from error


class Session:
    def __init__(
        self,
        model: Path | bytes,
        provider: str,
        *,
        exact: bool = False,
        optimise: bool = True,
        profile: Path | None = None,
        settings: dict[str, object] | None = None,
    ) -> None:
        """`exact` turns TensorFloat-32 off, whose rounding would look like a fault."""
        ort = onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        settings = (settings or {}) | ({"use_tf32": 0} if exact and provider == CUDA else {})
        source = model if isinstance(model, bytes) else str(model)
        self.provider = provider
        self.native = attempt(
            lambda: ort.InferenceSession(source, options, [(provider, settings)], enable_fallback=0)
        )
        self.outputs: list[str] = [each.name for each in self.native.get_outputs()]

    def run(self, feed: Feed) -> dict[str, Any]:
        return dict(zip(self.outputs, attempt(lambda: self.native.run(None, feed)), strict=True))

    def bound(self, feed: Feed) -> Callable[[], None]:
        """A run of `feed` that copies nothing between host and device."""
        device = "cuda" if self.provider == CUDA else "cpu"
        binding = self.native.io_binding()
        for name, array in feed.items():
            value = onnxruntime().OrtValue.ortvalue_from_numpy(array, device, 0)
            attempt(functools.partial(binding.bind_ortvalue_input, name, value))

        def run() -> None:
            for name in self.outputs:
                binding.bind_output(name, device)
            attempt(lambda: self.native.run_with_iobinding(binding))
            binding.synchronize_outputs()

        return run
