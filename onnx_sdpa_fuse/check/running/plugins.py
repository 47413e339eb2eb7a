"""Execution providers that come in a package of their own, which onnxruntime loads on request."""

import functools
import importlib
import importlib.util
from typing import Any

from onnx_sdpa_fuse.backends.device import Provider


def library_of(provider: Provider) -> str | None:
    """Return the path of the provider's library; None if it is built in, or not installed."""
    if provider.plugin is None or importlib.util.find_spec(provider.plugin) is None:
        return None
    return str(importlib.import_module(provider.plugin).get_library_path())


@functools.cache
def device_of(provider: Provider, ort: Any) -> Any:
    """Return the device that the plugin offers; None if there is no plugin, or it offers none."""

    def offered() -> Any:
        return next((each for each in ort.get_ep_devices() if each.ep_name == provider.name), None)

    if (library := library_of(provider)) is None:
        return None
    if offered() is None:  # Else the program that calls this tool has loaded it already.
        ort.register_execution_provider_library(provider.name, library)
    return offered()
