"""The JSON files that an export keeps beside its models."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx_sdpa_fuse.errors import UnprovenError

_SIDE_KEYS = ("crop_size", "size", "image_size", "sample_size")
_FRAME_KEYS = ("nb_max_frames",)
_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")
_ENCODER_KEYS = ("max_source_positions",)


class RealSizes(NamedTuple):
    """The sizes at which a model is meant to run, as far as its folder tells."""

    side: int | None = None  # Of an image.
    frames: int | None = None  # Of a spectrogram.
    length: int | None = None  # The most tokens.
    encoder_length: int | None = None


def read_settings(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file; empty if there is no such file."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise UnprovenError(f"{path.name} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise UnprovenError(f"{path.name} holds no JSON object")
    return settings


def real_sizes(folder: Path | None) -> RealSizes:
    sections: list[dict[str, Any]] = []
    for name in ("preprocessor_config.json", "config.json") if folder else ():
        with contextlib.suppress(UnprovenError):  # These are only hints.
            settings = read_settings(Path(folder or "", name))
            sections += [settings, *(e for e in settings.values() if isinstance(e, dict))]
    return RealSizes(
        *(_first_size(sections, e) for e in (_SIDE_KEYS, _FRAME_KEYS, _LENGTH_KEYS, _ENCODER_KEYS))
    )


def _first_size(sections: list[dict[str, Any]], keys: Sequence[str]) -> int | None:
    for section, key in itertools.product(sections, keys):
        size = section.get(key)
        if isinstance(size, dict):
            size = size.get("height", size.get("shortest_edge"))
        if type(size) is int and size > 0:
            return size
    return None
