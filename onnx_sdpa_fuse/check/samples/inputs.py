"""Inputs that a model accepts: token ids within the embedding, and masks and positions to match."""

import contextlib
import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.running.sessions import Feed, RunError, Runner
from onnx_sdpa_fuse.check.samples import pasts
from onnx_sdpa_fuse.check.samples.copies import WeightCopies
from onnx_sdpa_fuse.check.samples.dimensions import Dimensions, Sizing, WantedSizes
from onnx_sdpa_fuse.check.samples.token_ids import LARGE_VOCABULARY, token_ids
from onnx_sdpa_fuse.errors import FuseError, UnmeasurableError
from onnx_sdpa_fuse.facts.empty_axes import dimension_name
from onnx_sdpa_fuse.files.settings import real_sizes
from onnx_sdpa_fuse.graph.queries import attribute, kind, role_of
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH
from onnx_sdpa_fuse.interface.hints import with_hints
from onnx_sdpa_fuse.precisions import BRAIN
from onnx_sdpa_fuse.report import wrapping
from onnx_sdpa_fuse.rewriting.analyses import Analyses

Padding: TypeAlias = Literal[
    "unpadded",
    "right-padded",
    "left-padded",
    "with a gap",
    "with an empty row",
    "ending in padding",
    "of many lengths",
]
_MOST_ATTEMPTS = 60
_MOST_ELEMENTS = 2**32
_FEW_IDS = 8
_MOST_NAMED = 12
_PITCH, _HISS, _FEWEST_SAMPLES = 0.9, 1e-4, 1000  # Of a tone, in radians for each sample.


@dataclass(frozen=True)
class Sample:
    label: str
    feed: Feed
    sizing: Sizing
    # The [batch, keys] mask of a decoder's or encoder's own tokens, True at real ones.
    real_tokens: Array | None


class InputMaker:
    def __init__(
        self,
        analyses: Analyses,
        dims: Mapping[str, int],
        given: Mapping[str, Array],
        folder: Path | None = None,
    ) -> None:
        """`dims` and `given` fix some sizes and inputs. `folder` may hold the model's settings."""
        model, self._facts = analyses.model, analyses.main_facts
        self.interface = with_hints(analyses.interface, self._facts)
        self._masks = self.interface.masks
        self._given = {name: np.asarray(array) for name, array in given.items()}
        names = [value.name for value in model.graph.inputs]
        for name in self._given.keys() - names:
            raise FuseError(f"the model has no input '{name}'; it has {', '.join(map(str, names))}")
        open_inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self._inputs = [value for value in open_inputs if value.name not in self._given]
        # Given tokens still tell how long a mask must be.
        sized = [v for v in open_inputs if v in self._inputs or self._facts.has_shape(v)]
        pinned = _sizes_of(sized, self._given) | dict(dims)
        self.dimensions = Dimensions(sized, analyses, pinned, real_sizes(folder))
        self._copies = WeightCopies(analyses)
        self.most_tokens: int | None = None  # With the past; set where a cache has a capacity.
        self.has_mask = not self._masks.keys().isdisjoint(self._inputs)
        self.has_vocabulary = any(self._id_limit(v) > LARGE_VOCABULARY for v in self._inputs)
        self._switches = [value for value in self.interface.switches if value in self._inputs]
        # Beyond its filled length, a shared cache holds anything.
        shared = self.interface.shared_cache
        self._buffers = {each.present for each in shared.buffers} if shared else set()
        self.noise_scale = 1.0  # The size of the noise in inputs such as images and hidden states.
        self.rejected: dict[str, None] = {}  # The labels of samples that the model did not run.

    def accepted(
        self, session: Runner, request: WantedSizes, padding: Padding, known: Container[str] = ()
    ) -> tuple[Sample, Feed]:
        """Return the first sample near `request` that `session` runs, and its outputs.

        A sample whose label is `known` is not run again, and comes without outputs.
        """
        first_error = None
        # Sizes that copy too many weights come last, and of those the smallest first.
        for sizing in sorted(self._sizings(request), key=self._copies.excess)[:_MOST_ATTEMPTS]:
            sample = self.sample(sizing, padding)
            if sample.label in known:
                return sample, {}
            with contextlib.suppress(RunError):  # Not every decoder takes a prompt.
                sample.feed.update(self._real_pasts(session, sample))
            try:
                outputs = session.run(sample.feed).items()
                return sample, {name: each for name, each in outputs if name not in self._buffers}
            except RunError as error:
                first_error = first_error or error
                self.rejected[sample.label.removesuffix(f", {padding}")] = None
        raise RunError(f"{self._rejection()}. It said: {str(first_error)[:300]}")

    def _sizings(self, request: WantedSizes) -> list[Sizing]:
        sizings = list(self.dimensions.sizings(request))
        if self.most_tokens:
            sizings = [e for e in sizings if e.past + e.length <= self.most_tokens] or sizings
        return sizings

    def too_large_to_run(self, request: WantedSizes, padding: Padding) -> list[Sample]:
        """Return the prompt that `accepted` passes over for its copies of weights, if it does."""
        wanted = self._sizings(request)[:1]
        return [self.sample(e, padding) for e in wanted if not e.past and self._copies.excess(e)]

    def _rejection(self) -> str:
        advice = "Pass real inputs with --inputs FEEDS.npz"
        if self._inputs and self.dimensions.names:
            advice += f", or sizes with --dim NAME=SIZE for: {', '.join(self.dimensions.names)}"
        what = "given inputs" if self._given else "inputs that were made for it"
        if self._given and self._inputs:
            what += ", with the rest made up"
        return f"the original model rejects the {what}. {advice}"

    def rounded(self, feed: Feed) -> Feed:
        """The float32 noise of `feed`, with no more digits than float16 has."""
        made_up = (str(value.name) for value in self._inputs if value not in self._masks)
        noise = (name for name in made_up if feed[name].dtype == np.float32 and feed[name].size)
        return {name: feed[name].astype(np.float16).astype(np.float32) for name in noise}

    def _real_pasts(self, session: Runner, sample: Sample) -> Feed:
        made_up = [past for past in self.interface.pasts if past.value in self._inputs]
        length = min(sample.sizing.past, pasts.LONGEST_PROMPT)
        sizing = self.dimensions.prompt(sample.sizing, length)
        while length > pasts.SHORTEST_PROMPT and self._copies.excess(sizing):
            length -= 1
            sizing = self.dimensions.prompt(sample.sizing, length)
        if not (length and made_up) or sizing.length != length:
            return {}
        prompt = self.sample(sizing, "unpadded").feed
        for value, shape in sizing.shapes.items():
            if value in self._masks or value not in self._inputs:
                start = sample.feed[str(value.name)][tuple(map(slice, shape))]
                prompt |= {str(value.name): start} if start.shape == shape else {}
        return pasts.from_prompt(sample.feed, made_up, session.run(prompt), length)

    def sample(self, sizing: Sizing, padding: Padding) -> Sample:
        random = np.random.default_rng(0)
        for value, shape in sizing.shapes.items():
            if math.prod(shape) > _MOST_ELEMENTS:
                raise UnmeasurableError(
                    f"the input '{value.name}' would have the huge shape {shape}"
                )
        feed = {
            str(value.name): self._content(value, sizing, padding, random) for value in self._inputs
        }
        words = _sizes_in_words(sizing)
        words += [f"{value.name}={feed[str(value.name)].all()}" for value in self._switches]
        if sizing.first_position:
            words.append(f"positions from {sizing.first_position:,}")
        if any(self._is_a_tone(value, sizing, padding) for value in self._inputs):
            words.append("a tone")
        if self.noise_scale != 1:
            words.append(f"noise of size {self.noise_scale:g}")
        if self.has_mask:
            words.append(padding)
        if self._given:
            words.append("given inputs")
        feed |= self._given
        return Sample(", ".join(words) or "fixed sizes", feed, sizing, self._real_tokens(feed))

    def _real_tokens(self, feed: Feed) -> Array | None:
        value = self.interface.token_mask
        mask = feed.get(str(value.name)) if value else None
        if value is None or mask is None or mask.ndim < 2 or set(mask.shape[1:-1]) - {1}:
            return None
        real = mask != np.array(self._masks[value].padded).astype(mask.dtype)
        return np.asarray(real).reshape(len(mask), mask.shape[-1])

    def _content(
        self, value: ir.Value, sizing: Sizing, padding: Padding, random: np.random.Generator
    ) -> Array:
        name, shape, dtype = str(value.name).lower(), sizing.shapes[value], self._facts.dtype(value)
        if dtype is None or dtype == ir.DataType.STRING:
            raise UnmeasurableError(
                f"cannot make the input '{value.name}' of its type; pass --inputs"
            )
        content: object
        if value in self._masks and shape:
            real, padded = self._masks[value]
            is_ids = value in self.interface.table_rows  # Masked by the padding id.
            ids = 2 + token_ids(shape, self._id_limit(value) - 2, random) if is_ids else real
            content = np.where(_visible(shape, padding), ids, padded)
        elif dtype == ir.DataType.BOOL:
            is_on = padding == "unpadded" or value not in self._switches
            content = sizing.past > 0 if "cache" in name else is_on
        elif self._is_a_tone(value, sizing, padding):
            tone = np.sin(np.arange(shape[-1]) * _PITCH) / 2
            content = tone + random.standard_normal(shape) * _HISS
        elif dtype.is_floating_point():
            is_setting = np.prod(shape) <= 4  # Such as a speed, a scale or a time step.
            noise = random.standard_normal(shape) * self.noise_scale
            content = random.uniform(0.5, 1, shape) if is_setting else noise
            content = content / math.sqrt(_fan_in(value, shape))
        elif value in self.interface.positions:
            content = _apart_by_axis(value, self._positions(shape, sizing, padding))
        elif name == PAST_LENGTH:
            content = sizing.past
        elif re.search("len", name):
            content = sizing.length
        elif not shape:
            content = 1
        else:
            content = token_ids(shape, self._id_limit(value), random)
        array = np.array(np.broadcast_to(np.asarray(content), shape), dtype.numpy())
        return array.astype(np.float32) if dtype == BRAIN.dtype else array  # As sessions give it.

    def _is_a_tone(self, value: ir.Value, sizing: Sizing, padding: Padding) -> bool:
        """Noise fills every band of a spectrum, so one sample of audio leaves most bands quiet."""
        shape = sizing.shapes[value]
        is_wave = len(shape) == 2 or (len(shape) == 3 and shape[1] <= 2)
        is_audio = value in self.interface.signals and is_wave and shape[-1] >= _FEWEST_SAMPLES
        return is_audio and padding == "left-padded"

    def _positions(self, shape: tuple[int, ...], sizing: Sizing, padding: Padding) -> Array:
        """Count the real tokens, as a generation loop does."""
        mask = self.interface.token_mask
        mask_shape = sizing.shapes.get(mask, ()) if mask in self._inputs and mask else ()
        if mask_shape != (*shape[-2:-1], sizing.past + shape[-1]):
            return np.asarray(sizing.first_position + sizing.past + np.arange(shape[-1]))
        counts = _visible(mask_shape, padding).cumsum(-1)[..., sizing.past :]
        return np.asarray(sizing.first_position + np.maximum(counts - 1, 0))

    def _id_limit(self, value: ir.Value) -> int:
        default = 1 if "type" in str(value.name) else _FEW_IDS
        return self.interface.table_rows.get(value, default)


def _sizes_in_words(sizing: Sizing) -> list[str]:
    """Some exporters give each past a dimension of its own. Then each size is named only once."""
    named = [
        (name, "/".join(dict.fromkeys(map(str, sizes))))
        for name, sizes in sizing.named.items()
        if "+" not in name
    ]
    if len(named) > _MOST_NAMED:
        named = [first for first, *_ in wrapping.grouped(named, lambda each: each[1])]
    return [f"{name}={size}" for name, size in named]


def _apart_by_axis(value: ir.Value, positions: Array) -> Array:
    """Give time, height and width positions of their own, so that no mix-up of them can hide."""
    shape = list(value.shape or ())
    if len(shape) != 3 or not isinstance(shape[0], int) or shape[0] not in (3, 4):
        return positions
    return np.asarray(positions // np.arange(1, shape[0] + 1).reshape(-1, 1, 1))


def _fan_in(value: ir.Value, shape: tuple[int, ...]) -> int:
    """Return how many terms a layer sums, if `value` is its weights."""
    for node in (node for node, index in value.uses() if role_of(node, index) == "weights"):
        if kind(node) in operators.CONVOLUTIONS:
            return math.prod(shape[1:])
        if kind(node) in operators.PRODUCTS and len(shape) == 2:
            return int(shape[attribute(node, "transB", 0)])
    return 1


def _sizes_of(inputs: list[ir.Value], given: Feed) -> dict[str, int]:
    return {
        name: size
        for value in inputs
        if value.name in given
        for axis, size in enumerate(given[value.name].shape[: len(value.shape or ())])
        if (name := dimension_name(value, axis)) != "?"
    }


def _visible(shape: tuple[int, ...], padding: Padding) -> Array:
    """Pad a third of the keys, or all, in the batch's last row; or the last key of every row."""
    visible, third = np.ones(shape, bool), shape[-1] // 3
    if padding == "of many lengths":  # Spread evenly, so that about half of the tokens are real.
        lengths = np.linspace(shape[-1], max(1, shape[-1] // 16), shape[0])
        return np.asarray(
            visible & (np.arange(shape[-1]) < lengths.reshape(-1, *np.ones(len(shape) - 1, int)))
        )
    if padding == "ending in padding":
        visible[..., max(1, shape[-1] - 1) :] = False
        return visible
    if padding == "with a gap" and len(shape) > 2:  # For some queries only, if each has its row.
        visible[-1, ..., shape[-2] // 2 :, third : 2 * third] = False
        return visible
    hidden = {
        "unpadded": slice(0),
        "right-padded": slice(shape[-1] - third, None),
        "left-padded": slice(third),
        "with a gap": slice(third, 2 * third),
        "with an empty row": slice(None),
    }
    (visible[-1] if len(shape) > 1 else visible)[..., hidden[padding]] = False
    return visible
