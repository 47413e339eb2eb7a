"""Which kernel onnxruntime really ran for each block, and what it left to the CPU."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running.fallbacks import heavy_on_the_host
from onnx_sdpa_fuse.check.running.sessions import Feed, Session, scratch_folder
from onnx_sdpa_fuse.graph.queries import PREFIX

_SWITCH = "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO"
_LINE = re.compile(r"Operator=(\S+)(?: Node=(.*?))? DataType=.*?SdpaKernel=(\w+)")
_KERNEL_NAMES = {
    "CUDNN_FLASH_ATTENTION": "cudnn",
    "FLASH_ATTENTION": "flash",
    "EFFICIENT_ATTENTION": "memory-efficient",
    "MATH": "math",
}


@dataclass(frozen=True)
class KernelRun:
    block: str
    operator: str
    kernel: str


def observe(path: Path, feed: Feed, provider: Provider) -> tuple[list[KernelRun], list[str]]:
    """The attention kernels of one run, and the nodes whose tensor work fell back to the CPU."""
    with scratch_folder() as scratch, tempfile.TemporaryFile() as printed:
        with _debugging_into(printed):
            session = Session(path, provider, profile=Path(scratch, "profile"))
            session.run(feed)
        ran = session.profile()
        printed.seek(0)
        kernels = {
            node: kernel
            for _, node, kernel in _LINE.findall(printed.read().decode(errors="replace"))
        }
    runs = [
        KernelRun(
            name.partition(f"/{PREFIX}")[0], details["op_name"], _kernel(kernels.get(name), details)
        )
        for name, _, details in ran
        if "Attention" in details["op_name"]
        if not provider.plugin or details["provider"] == HOST.name  # A plugin names no kernels.
    ]
    return runs, heavy_on_the_host(ran, provider, [feed])


def _kernel(reported: str | None, details: dict[str, Any]) -> str:
    if details["provider"] == HOST.name:
        return HOST.memory
    if reported is None:
        return "not reported"
    return (
        "tensorrt" if reported.startswith("TRT") else _KERNEL_NAMES.get(reported, reported.lower())
    )


@contextlib.contextmanager
def _debugging_into(file: IO[bytes]) -> Iterator[None]:
    """onnxruntime names its kernels only on the process's own standard output."""
    sys.stdout.flush()
    previous, stdout = os.environ.get(_SWITCH), os.dup(1)
    os.environ[_SWITCH] = "1"
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        if previous is None:
            del os.environ[_SWITCH]
        else:
            os.environ[_SWITCH] = previous
