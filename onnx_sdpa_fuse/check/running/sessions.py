"""onnxruntime sessions on the provider of a device, if that works here."""

import contextlib
import functools
import importlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.devices.registry import device_named
from onnx_sdpa_fuse.check.running import plugins, rehearsals
from onnx_sdpa_fuse.errors import FuseError, UnmeasurableError
from onnx_sdpa_fuse.files import protos, saving
from onnx_sdpa_fuse.files.staging import scratch_prefix
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.operators.records import Release
from onnx_sdpa_fuse.precisions import BRAIN, HALF, SINGLE, Precision
from onnx_sdpa_fuse.report.stamp import stamped_device

Feed: TypeAlias = dict[str, Array]
ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model
_FATAL_ONLY = 4
_FLOATS = {"tensor(float)": SINGLE, "tensor(float16)": HALF, "tensor(bfloat16)": BRAIN}
_PROBE = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Relu(x)}'


class RunError(FuseError):
    """onnxruntime could not load a model, or run it on some inputs."""


def onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise UnmeasurableError(
            "verifying, benchmarking and converting to float16 need onnxruntime: install"
            " 'onnx-sdpa-fuse[gpu]', or 'onnx-sdpa-fuse[cpu]'"
        ) from error


def is_installed() -> bool:
    try:
        return bool(onnxruntime())
    except FuseError:
        return False


def installed_release() -> Release:
    return Release.parse(onnxruntime().__version__)


def provider_here(wanted: Provider) -> Provider:
    """Return `wanted` if it works on this machine, and else the host."""
    is_present = wanted.plugin or wanted.name in onnxruntime().get_available_providers()
    return wanted if is_present and not provider_problem(wanted) else HOST


@functools.cache
def provider_problem(provider: Provider) -> str | None:
    """Say why `provider` does not work, where this machine or its packages suggest it should."""
    ort, install = onnxruntime(), f"install 'onnx-sdpa-fuse[{provider.extra}]'"
    if provider == HOST:
        return None
    if provider.plugin:
        if plugins.library_of(provider) is None:
            return f"the provider for {provider.title} is missing: {install}"
        if not attempt(lambda: plugins.device_of(provider, ort)):
            return f"onnxruntime finds no GPU for {provider.title}"
    elif provider.name not in ort.get_available_providers():
        is_expected = provider.telltale and shutil.which(provider.telltale)
        advice = f"this onnxruntime has no {provider.title}. Uninstall it, and {install}"
        return advice if is_expected else None
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()  # The libraries of NVIDIA's wheels are on no path.
    try:
        probe = _probe(provider)
    except RunError as error:
        return str(error)[-300:]
    is_used = probe.native.get_providers()[0] == provider.name
    return (
        None if is_used else f"onnxruntime cannot load the libraries of {provider.title}: {install}"
    )


def holding_the_device(provider: Provider) -> "Session | None":
    """Return a session to keep. With its last one, a plugin drops the shaders that it compiled."""
    return _probe(provider) if provider.plugin else None


def _probe(provider: Provider) -> "Session":
    return Session(onnx.parser.parse_model(_PROBE).SerializeToString(), provider)


def provider_for(result: ir.Model, device: str | None) -> Provider:
    """Return where to check `result`: on `device`, or else on the one that it was made for."""
    return provider_here(device_named(device or stamped_device(result)).provider)


def as_file(source: ModelSource, scratch: Path, name: str) -> Path:
    """onnxruntime reads a model above 2 GiB only from a file."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    model = copy_of(source) if isinstance(source, ir.Model) else protos.from_proto(source)
    path = Path(tempfile.mkdtemp(dir=scratch), f"{name}.onnx")
    saving.write(model, path, f"{name}.data", wants_data=True)
    return path


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder:
        yield Path(folder)


def attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        raise RunError(" ".join(str(error).split())) from error


def _saturated(array: Array, precision: Precision) -> Array:
    """A mask's lowest value stays finite. onnxruntime takes bfloat16 only as its bits."""
    dtype, largest = precision.dtype.numpy(), precision.largest
    if precision == BRAIN and array.dtype == np.uint16:
        return array
    if array.dtype != dtype:
        wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
        array = np.where(np.isfinite(wide), np.clip(wide, -largest, largest), wide).astype(dtype)
    return array.view(np.uint16) if precision == BRAIN else array


def _on_the_host(value: Any) -> Array:
    """Return a copy of an OrtValue. One in bfloat16 becomes float32."""
    if value.element_type() != BRAIN.dtype:
        return np.array(value.numpy())
    bits = np.zeros(value.shape(), np.uint16)
    if bits.size:
        wrap = onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type
        wrap(bits, int(BRAIN.dtype)).update_inplace(value)
    return bits.view(BRAIN.dtype.numpy()).astype(np.float32)


class Runner(Protocol):
    def run(self, feed: Feed) -> dict[str, Any]: ...


class Session:
    def __init__(
        self,
        model: Path | bytes,
        provider: Provider,
        *,
        exact: bool = False,
        optimise: bool = True,
        packs_weights: bool = True,
        keeps_order: bool = False,
        profile: Path | None = None,
        settings: Mapping[str, object] | None = None,
        fixed_sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`exact` turns TensorFloat-32 off, whose rounding would look like a fault.

        Without `packs_weights`, external weights stay mapped from their file. With `keeps_order`,
        nodes run in the order of the file, and their results are freed as soon as they are read.
        """
        ort = onnxruntime()
        if optimise and isinstance(model, Path) and rehearsals.crashes(model, provider):
            raise RunError(rehearsals.CRASH)
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not packs_weights and provider == HOST:  # Elsewhere, NhwcConv cannot do without.
            options.add_session_config_entry("session.disable_prepacking", "1")
        if keeps_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = options.enable_mem_reuse = False
        if exact:  # Nothing is timed, and idle threads that spin hold up a busy machine.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        for name, size in (fixed_sizes or {}).items():
            options.add_free_dimension_override_by_name(name, size)
        settings = {**(settings or {}), **(provider.exact_options if exact else {})}
        source = model if isinstance(model, bytes) else str(model)
        self.provider = provider
        if provider.plugin:
            texts = {name: str(value) for name, value in settings.items()}
            options.add_provider_for_devices([plugins.device_of(provider, ort)], texts)
        built_in = None if provider.plugin else [(provider.name, settings)]
        self.native = attempt(
            lambda: ort.InferenceSession(source, options, built_in, enable_fallback=0)
        )
        self.outputs: list[str] = [each.name for each in self.native.get_outputs()]
        self._float_inputs = {
            each.name: _FLOATS[each.type]
            for each in self.native.get_inputs()
            if each.type in _FLOATS
        }
        ends = (*self.native.get_inputs(), *self.native.get_outputs())
        self._needs_binding = any(_FLOATS.get(each.type) == BRAIN for each in ends)

    def suited(self, feed: Feed) -> Feed:
        """`feed` in this model's float types, which a conversion may have changed."""
        return {
            name: _saturated(array, self._float_inputs[name])
            if name in self._float_inputs
            else array
            for name, array in feed.items()
        }

    def run(self, feed: Feed, aliases: Mapping[str, str] | None = None) -> dict[str, Any]:
        """`aliases` names, for some outputs, the input whose memory they share."""
        if aliases or self._needs_binding:
            binding = self.binding(feed, aliases or {})
            attempt(lambda: self.native.run_with_iobinding(binding))
            binding.synchronize_outputs()
            return dict(zip(self.outputs, map(_on_the_host, binding.get_outputs()), strict=True))
        results = attempt(lambda: self.native.run(None, self.suited(feed)))
        return dict(zip(self.outputs, results, strict=True))

    def sizes_in(self, feed: Feed) -> dict[str, int]:
        """Return the size that `feed` gives each named dimension of the inputs."""
        inputs = self.native.get_inputs()
        pairs = (pair for e in inputs for pair in zip(e.shape, feed[e.name].shape, strict=True))
        return {dim: size for dim, size in pairs if isinstance(dim, str)}

    def on_device(self, feed: Feed) -> dict[str, Any]:
        suited = self.suited(feed).items()
        return {name: self._placed(name, np.require(e, requirements="C")) for name, e in suited}

    def _placed(self, name: str, array: Array) -> Any:
        values, memory = onnxruntime().OrtValue, self.provider.memory
        if self.provider.plugin and array.dtype.kind != "f":
            memory = HOST.memory  # The host works on integers, and would have to fetch them.
        if self._float_inputs.get(name) != BRAIN:
            return values.ortvalue_from_numpy(array, memory, 0)
        value = values.ortvalue_from_shape_and_type(array.shape, int(BRAIN.dtype), memory, 0)
        if array.size:
            value.update_inplace(array)
        return value

    def binding(self, feed: Feed, aliases: Mapping[str, str]) -> Any:
        binding, values = self.native.io_binding(), self.on_device(feed)
        binding.kept_alive = values
        for name, value in values.items():
            attempt(functools.partial(binding.bind_ortvalue_input, name, value))
        for name in self.outputs:
            if name in aliases:
                binding.bind_ortvalue_output(name, values[aliases[name]])
            else:
                binding.bind_output(name, self.provider.memory)
        return binding

    def profile(self) -> list[tuple[str, float, dict[str, Any]]]:
        """Each node that has run: its name, its microseconds, and onnxruntime's details."""
        events = json.loads(Path(self.native.end_profiling()).read_text(errors="replace"))
        return [
            (each["name"].removesuffix("_kernel_time"), each["dur"], each["args"])
            for each in events
            if "provider" in each.get("args", {})
        ]

    def bound(self, feed: Feed) -> Callable[[], None]:
        """A run of `feed` that copies nothing between host and device."""
        binding = self.binding(feed, {})
        wait = self.waiting_for(binding)

        def run() -> None:
            for name in self.outputs:
                binding.bind_output(name, self.provider.memory)
            attempt(lambda: self.native.run_with_iobinding(binding))
            wait()

        return run

    def waiting_for(self, binding: Any) -> Callable[[], object]:
        """A plugin's run returns at once. A copy to the host waits for all the work before it."""
        if not self.provider.plugin:
            return lambda: binding.synchronize_outputs()
        ort, numbers = onnxruntime(), np.zeros(4, np.float32)
        source = ort.OrtValue.ortvalue_from_numpy(numbers, self.provider.memory, 0)
        target = ort.OrtValue.ortvalue_from_numpy(numbers)
        return lambda: ort.copy_tensors([source], [target])


def seed_random_nodes(model: ir.Model) -> None:
    """Make every copy of `model` draw the same random numbers."""
    nodes = (n for n in queries.all_nodes(model) if queries.kind(n) in operators.RANDOM)
    for serial, node in enumerate(nodes, 1):
        node.attributes.add(ir.AttrFloat32("seed", serial))
