"""The command `onnx-fuse-sdpa`."""

from onnx_sdpa_fuse.cli.command import main

__all__ = ["main"]
