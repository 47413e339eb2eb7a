"""The execution providers. Several devices may share one."""

import ctypes
import sys

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.kernel_table import KernelTable
from onnx_sdpa_fuse.graph.queries import attribute, kind, optional_input
from onnx_sdpa_fuse.operators.records import Release
from onnx_sdpa_fuse.precisions import HALF


def _cuda_mib() -> int:
    """Of the GPU on which this thread has run a session, by all its users."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return (total.value - free.value) // 2**20


def _cuda_declines(node: ir.Node) -> bool:
    if kind(node) == "ConvTranspose":
        pads = list(attribute(node, "pads", ()))
        is_even = pads[: len(pads) // 2] == pads[len(pads) // 2 :]
        return not is_even or "SAME" in attribute(node, "auto_pad", "")
    if kind(node) in ("RNN", "GRU", "LSTM"):
        has_peepholes = optional_input(node, 7) is not None
        resets_first = kind(node) == "GRU" and not attribute(node, "linear_before_reset")
        is_custom = any(attribute(node, each) for each in ("activations", "clip", "input_forget"))
        return has_peepholes or resets_first or is_custom
    return bool(attribute(node, "select_last_index"))


# Every machine has it, and it runs the nodes for which another provider has no kernel.
HOST = Provider(
    name="CPUExecutionProvider",
    title="the CPU",
    kernels=KernelTable("cpu"),
    extra="cpu",
    memory="cpu",
    widened=frozenset({HALF.dtype}),
)
CUDA = Provider(
    name="CUDAExecutionProvider",
    title="CUDA",
    kernels=KernelTable("cuda"),
    extra="gpu",
    memory="cuda",
    telltale="nvidia-smi",
    declines=_cuda_declines,
    # A check runs each size once, and cuDNN's search for its fastest convolution takes seconds.
    exact_options={"use_tf32": 0, "cudnn_conv_algo_search": "DEFAULT"},
    # An arena that grows by just what is asked for, so that its size is the peak of the need.
    timing_options={"arena_extend_strategy": "kSameAsRequested"},
    capture_options={"enable_cuda_graph": 1},
    used_mib=_cuda_mib,
    timed_batch=(8, 512),
)
WEBGPU = Provider(
    name="WebGpuExecutionProvider",
    title="WebGPU",
    kernels=KernelTable("webgpu"),
    extra="webgpu",
    memory="webgpu",
    plugin="onnxruntime_ep_webgpu",
    first_release=Release(1, 32),
    fragile_queries=32,
    mixes_up_ands=True,
    timed_batch=(1, 256),
)
