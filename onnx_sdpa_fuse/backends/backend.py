"""The one record of what depends on the runtime, its release and the device."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.kernels import SHORTEST_EFFICIENT
from onnx_sdpa_fuse.backends.releases import FIRST_RELEASE, SHARED_CACHE
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph.queries import record_of
from onnx_sdpa_fuse.graph.tensors import FLOAT, FLOAT16, HALF_TYPES
from onnx_sdpa_fuse.operators import (
    GROUP_QUERY,
    MULTI_HEAD,
    PROJECTING_ATTENTION,
    STANDARD_ATTENTION,
)
from onnx_sdpa_fuse.operators.records import OLDEST, Release
from onnx_sdpa_fuse.options import Options

_HALF, _SINGLE = True, False


@dataclass(frozen=True)
class Backend:
    # Attention operators, fastest first.
    attention_operators: tuple[str, ...]
    # On CUDA, shapes decide between kernels of very different speed, and an `If` on a tensor's
    # values waits for the device.
    is_cuda: bool
    # Whether an operator with a drawback is still better than no fusion.
    always_gains: bool
    # By operator and whether it runs in 16 bits: why it cannot serve, and why it is slow.
    missing: Mapping[tuple[str, bool], str]
    slow: Mapping[tuple[str, bool], str]
    gains_from_float16: bool = True
    name: str = "onnxruntime"
    release: Release | None = None  # None for the newest.
    # Whether it is onnxruntime. Other runtimes get the default domain, no `If`, and plain forms.
    is_onnxruntime: bool = True
    newest_opset: int = 24  # That a model may be raised to.
    # From the next opset on, onnxruntime silently writes the standard Attention out again.
    newest_attention_opset: int = 24

    def has(self, operator: str) -> bool:
        """Whether this runtime runs `operator` correctly, on this device at least."""
        record = operators.record(operator)
        if not (record.cpu or (record.cuda and self.is_cuda)):
            return False
        if not self.is_onnxruntime:
            return onnx.defs.has(operator)
        return self.release is None or record.first_release <= self.release

    def has_feature(self, feature: str) -> bool:
        """Whether this runtime gets right one of the things that `releases.py` lists."""
        return self.release is None or FIRST_RELEASE[feature] <= self.release

    def has_float16_kernel(self, operator: str) -> bool:
        record = operators.record(operator)
        return FLOAT16 in record.cuda and not record.needs_float32

    def keeps_on_the_device(self, node: ir.Node) -> bool:
        """Whether `node` is sure to have a CUDA kernel, so that its inputs need no fence."""
        record = record_of(node)
        has_type = FLOAT in record.cuda or node.outputs[0].dtype in record.cuda
        return record.is_always_on_cuda and has_type

    def objections(self, operator: str, dtype: ir.DataType) -> list[str]:
        if not self.has(operator):
            return [f"{self.name} does not run it, or not correctly"]
        found = self.missing.get((operator, dtype in HALF_TYPES))
        return [found] if found else []

    def drawbacks(self, operator: str, dtype: ir.DataType) -> list[str]:
        found = self.slow.get((operator, dtype in HALF_TYPES))
        return [found] if found else []

    def kernel_lost(self, op_type: str, current: int, wanted: int) -> str | None:
        """The device on which `op_type` loses its kernel between two opsets."""
        lost = operators.record(op_type).lost_at_opset_22 if current < 22 <= wanted else None
        return lost if self.is_onnxruntime or lost == "CPU" else None

    def breaks_signed_int8(self, current: int, wanted: int) -> bool:
        """From opset 21 on, moving a Transpose past a signed DequantizeLinear spoils the model."""
        return current < 21 <= wanted


_CUDA = Backend(
    attention_operators=(PROJECTING_ATTENTION, MULTI_HEAD, STANDARD_ATTENTION, GROUP_QUERY),
    is_cuda=True,
    always_gains=True,
    missing={(GROUP_QUERY, _SINGLE): "it has no float32 kernel on CUDA"},
    slow={(MULTI_HEAD, _SINGLE): f"in float32 it runs unfused below {SHORTEST_EFFICIENT} tokens"},
)
_CPU = Backend(
    attention_operators=(STANDARD_ATTENTION, GROUP_QUERY, MULTI_HEAD, PROJECTING_ATTENTION),
    is_cuda=False,
    always_gains=False,
    missing=dict.fromkeys(
        ((PROJECTING_ATTENTION, _HALF), (PROJECTING_ATTENTION, _SINGLE)),
        "packing is measured to pay only on CUDA",
    ),
    slow={
        (STANDARD_ATTENTION, _HALF): "on the CPU, its 16-bit kernel is slower than no fusion",
        (GROUP_QUERY, _SINGLE): "on the CPU, its float32 kernel is slower on short lengths",
        **{
            (each, _SINGLE): "on the CPU, a sum and a norm are faster"
            for each in operators.SKIP_NORMS
        },
    },
    gains_from_float16=False,
)


_STANDARD = Backend(
    attention_operators=(STANDARD_ATTENTION,),
    is_cuda=False,
    always_gains=True,
    missing={},
    slow={},
    name="the standard",
    is_onnxruntime=False,
    newest_attention_opset=onnx.defs.onnx_opset_version(),
)
_TARGETS = {"attention": STANDARD_ATTENTION, "mha": MULTI_HEAD, "gqa": GROUP_QUERY}
# Releases without the standard Attention lack CUDA kernels for many operators of later opsets.
_NEWEST_OPSET_OF_OLD_RELEASES = 17


def backend_for(options: Options) -> Backend:
    """Raises `FuseError` for options that the runtime cannot serve."""
    backend = _of_runtime({"cuda": _CUDA, "cpu": _CPU}[options.device], options.runtime)
    if options.target != "auto" and not backend.has(_TARGETS[options.target]):
        raise FuseError(f"the target {options.target} is not available in {backend.name}")
    if options.shared_cache and not (
        backend.has(GROUP_QUERY) and backend.has_feature(SHARED_CACHE)
    ):
        first = FIRST_RELEASE[SHARED_CACHE]
        raise FuseError(f"shared_cache needs onnxruntime {first} or later, not {backend.name}")
    if options.shared_cache and options.target not in ("auto", "gqa"):
        raise FuseError(f"shared_cache needs the target gqa, not {options.target}")
    return backend


def _of_runtime(newest: Backend, runtime: object) -> Backend:
    if runtime in ("onnxruntime", "standard"):
        return newest if runtime == "onnxruntime" else _STANDARD
    found = re.fullmatch(r"onnxruntime-(1\.\d+)(\.\d+)?", str(runtime))
    if found is None or (release := Release.parse(found[1])) < OLDEST:
        names = f"onnxruntime, onnxruntime-1.NN from {OLDEST} on, or standard"
        raise FuseError(f"runtime must be {names}, not {runtime!r}")
    backend = dataclasses.replace(newest, name=f"onnxruntime {release}", release=release)
    if backend.has(STANDARD_ATTENTION):
        return backend
    # MultiHeadAttention is all that there is, and saves memory even where it saves no time.
    return dataclasses.replace(
        backend, newest_opset=_NEWEST_OPSET_OF_OLD_RELEASES, always_gains=True
    )
