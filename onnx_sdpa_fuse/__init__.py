"""Fuse the attention in ONNX models onto onnxruntime's fastest GPU kernels."""

from .api import FuseSdpaPass, analyze, fuse_sdpa
from .errors import FuseError
from .report import Report

__all__ = ["FuseError", "FuseSdpaPass", "Report", "analyze", "fuse_sdpa"]
