"""Fuse the attention in ONNX models onto onnxruntime's fastest GPU kernels."""

from onnx_sdpa_fuse.api import FuseSdpaPass, analyze, fuse_sdpa
from onnx_sdpa_fuse.check.judging.verify import verify
from onnx_sdpa_fuse.check.timing.benchmark import benchmark
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.report.report import Report
from onnx_sdpa_fuse.version import __version__ as __version__

__all__ = ["FuseError", "FuseSdpaPass", "Report", "analyze", "benchmark", "fuse_sdpa", "verify"]
