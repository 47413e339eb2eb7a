"""The `kv_cache_dtype` in config.json, from which transformers.js 4.0 makes a first, empty cache.

Its models lie in `onnx/`, and end in the name of their precision: `model_q4.onnx`.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.files.folders import Caches
from onnx_sdpa_fuse.files.settings import read_settings

_SECTION, _KEY = "transformers.js_config", "kv_cache_dtype"
_PRECISION = re.compile(r"_(fp16|u?int8|quantized|bnb4|q\d(?:f16)?)$")


class CacheSettings:
    """Collects the type of each model's cache, in one folder and the folders in it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._types: dict[Path, dict[str, str]] = defaultdict(dict)
        self._changed: set[Path] = set()

    def add(self, model: Path, before: Caches, after: Caches) -> None:
        if model.parent.name != "onnx" or (dtype := _type_of_keys(after)) is None:
            return
        path = model.parent.with_name("config.json")
        self._types[path][_precision_of(model)] = dtype
        if dtype != _type_of_keys(before):
            self._changed.add(path)

    def texts(self) -> dict[Path, str]:
        """Return each config.json that would state a wrong type, with the right ones."""
        texts = {path: _with_types(self._root / path, self._types[path]) for path in self._changed}
        return {path: text for path, text in texts.items() if text}


def _type_of_keys(caches: Caches) -> str | None:
    types = (dtype for name, dtype in caches.taken.items() if name.endswith(".key") and dtype)
    return next((each.numpy().name for each in types), None)


def _precision_of(model: Path) -> str:
    found = _PRECISION.search(model.stem)
    return found[1].replace("quantized", "q8") if found else "fp32"


def _with_types(path: Path, types: dict[str, str]) -> str | None:
    """Return None if there is no such file, or transformers.js could not read it either."""
    try:
        settings = read_settings(path)
    except UnprovenError:
        return None
    if not settings or not isinstance(section := settings.setdefault(_SECTION, {}), dict):
        return None
    section[_KEY] = types
    by_device = section.get("device_config")
    for each in by_device.values() if isinstance(by_device, dict) else ():
        if isinstance(each, dict) and _KEY in each:
            each[_KEY] = types
    return json.dumps(settings, indent=2) + "\n"
