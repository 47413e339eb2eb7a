"""A runtime, its release and a device, and what they run together."""

import dataclasses
import re
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Device, Provider, Reasons
from onnx_sdpa_fuse.backends.devices.cpu import CPU
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.releases import FIRST_RELEASE, SHARED_CACHE
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.operators import (
    GROUP_QUERY,
    MULTI_HEAD,
    STANDARD_ATTENTION,
)
from onnx_sdpa_fuse.operators.records import OLDEST, UNKNOWN, Release
from onnx_sdpa_fuse.precisions import PRECISIONS


@dataclass(frozen=True)
class Backend:
    device: Device
    checked_on: Provider  # That of the device which was asked for, whatever the runtime.
    name: str = "onnxruntime"
    release: Release | None = None  # None for the newest.
    # Whether it is onnxruntime. Other runtimes get the default domain, no `If`, and plain forms.
    is_onnxruntime: bool = True

    def objection(
        self, operator: str, dtype: ir.DataType | None = None, opset: int | None = None
    ) -> str:
        """Say why `operator` cannot run here, on `dtype` and at `opset`; empty if it can.

        This is the one question about what is available. None stands for any type, or any opset.
        """
        record, provider = operators.record(operator), self.device.provider
        if record is UNKNOWN or not (self.is_onnxruntime or onnx.defs.has(operator)):
            return f"{self.name} does not run it"
        if not self.is_onnxruntime:
            is_defined = opset is None or onnx.defs.has(operator, opset)
            return "" if is_defined else f"the model's opset {opset} does not define it"
        if self.release is not None and record.first_release > self.release:
            return f"{self.name} does not run it, or not correctly"
        if not provider.runs(operator):
            return f"it has no kernel on {provider.title}"
        if dtype is not None and not provider.runs(operator, dtype):
            return f"it has no {dtype.numpy().name} kernel on {provider.title}"
        if not provider.runs(operator, dtype, opset):
            return f"it has no kernel at the model's opset {opset}"
        return _reason(self.device.faults, operator, dtype)

    def drawback(self, operator: str, dtype: ir.DataType | None) -> str:
        """Say why `operator` is slow here; empty if it is not."""
        return _reason(self.device.slow, operator, dtype)

    def has_feature(self, feature: str) -> bool:
        """Whether it gets right one of the things that `releases.py` lists."""
        is_released = self.release is None or FIRST_RELEASE[feature] <= self.release
        return is_released and feature not in self.device.lacks

    @property
    def on_the_host(self) -> "Backend":
        """The same runtime, for the nodes that it leaves to the CPU."""
        return dataclasses.replace(self, device=CPU)

    def kernel_lost(self, op_type: str, current: int, wanted: int) -> Provider | None:
        """Return a provider on which `op_type` loses its kernel between two opsets."""
        for each in (self.device.provider, *self.device.also_runs_on):
            if each.runs(op_type, None, current) and not each.runs(op_type, None, wanted):
                return each
        return None


def _reason(known: Reasons, operator: str, dtype: ir.DataType | None) -> str:
    """Without a type, only a reason that holds in every precision counts."""
    if dtype is None:
        found = [known.get((operator, each), "") for each in PRECISIONS.values()]
        return found[0] if all(found) else ""
    return known.get((operator, PRECISIONS[dtype]), "") if dtype in PRECISIONS else ""


_TARGETS = {"attention": STANDARD_ATTENTION, "mha": MULTI_HEAD, "gqa": GROUP_QUERY}
# Releases without the standard Attention lack CUDA kernels for many operators of later opsets.
_NEWEST_OPSET_OF_OLD_RELEASES = 17


def backend_for(device: Device, runtime: str, target: str, *, shares_cache: bool) -> Backend:
    """Raises `FuseError` for choices that the runtime cannot serve."""
    backend = _of_runtime(device, runtime)
    device = backend.device
    if target != "auto" and backend.objection(_TARGETS[target]):
        if device.provider.fragile_queries is None:
            raise FuseError(f"the target {target} is not available in {backend.name}")
        # Attention stays written out, which is the way around a driver that gets it wrong.
        backend = dataclasses.replace(backend, device=dataclasses.replace(device, attention=()))
    if shares_cache and (backend.objection(GROUP_QUERY) or not backend.has_feature(SHARED_CACHE)):
        first = FIRST_RELEASE[SHARED_CACHE]
        raise FuseError(f"shared_cache needs onnxruntime {first} or later, not {backend.name}")
    if shares_cache and target not in ("auto", "gqa"):
        raise FuseError(f"shared_cache needs the target gqa, not {target}")
    return backend


def _of_runtime(device: Device, runtime: object) -> Backend:
    if runtime == "onnxruntime":
        return Backend(device, device.provider)
    if runtime == "standard":
        _check_release(device, None)
        # The traits of onnxruntime's kernels say nothing of another runtime. The checks run on
        # the host at least, so the result keeps its kernels there.
        plain = Device(
            device.name,
            device.title,
            HOST,
            (STANDARD_ATTENTION,),
            fast_precision=device.fast_precision,
            favours_int8=True,
        )
        return Backend(plain, device.provider, "the standard", is_onnxruntime=False)
    found = re.fullmatch(r"onnxruntime-(1\.\d+)(\.\d+)?", str(runtime))
    if found is None or (release := Release.parse(found[1])) < OLDEST:
        names = f"onnxruntime, onnxruntime-1.NN from {OLDEST} on, or standard"
        raise FuseError(f"runtime must be {names}, not {runtime!r}")
    _check_release(device, release)
    backend = Backend(device, device.provider, f"onnxruntime {release}", release)
    if operators.record(STANDARD_ATTENTION).first_release <= release:
        return backend
    # MultiHeadAttention is all that there is, and saves memory even where it saves no time.
    old = dataclasses.replace(device, always_gains=True, newest_opset=_NEWEST_OPSET_OF_OLD_RELEASES)
    return dataclasses.replace(backend, device=old)


def _check_release(device: Device, release: Release | None) -> None:
    """Refuse a runtime that does not have the device's kernels. None stands for the standard."""
    first = device.provider.first_release
    if first is not None and (release is None or release < first):
        raise FuseError(f"the device {device.name} needs the runtime onnxruntime {first} or later")
