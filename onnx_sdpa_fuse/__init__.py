"""Fuse the attention in ONNX models onto onnxruntime's fastest GPU kernels."""

from .api import FuseSdpaPass, analyze, fuse_sdpa
from .errors import FuseError
from .report import Report
from .runtime.benchmark import benchmark
from .runtime.verify import verify

__version__ = "0.1.0"
__all__ = ["FuseError", "FuseSdpaPass", "Report", "analyze", "benchmark", "fuse_sdpa", "verify"]
