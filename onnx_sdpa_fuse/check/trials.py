"""The inputs on which a model is checked, and what the original gives for them."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_sdpa_fuse.check.comparison import TOLERANCES, Comparison
from onnx_sdpa_fuse.check.dimensions import WantedSizes
from onnx_sdpa_fuse.check.inputs import InputMaker, Padding, Sample
from onnx_sdpa_fuse.check.sessions import Feed, RunError, Runner, Session
from onnx_sdpa_fuse.errors import FuseError

logger = logging.getLogger(__name__)
# A prompt, several tokens onto a past and one token, each on both sides of any guard.
USUAL: tuple[tuple[WantedSizes, Padding], ...] = (
    (WantedSizes(2, 11), "unpadded"),
    (WantedSizes(3, 13), "right-padded"),
    (WantedSizes(2, 37), "left-padded"),
    (WantedSizes(2, 7, past=5), "unpadded"),
    (WantedSizes(3, 4, past=9), "left-padded"),
    (WantedSizes(1, 1, past=6), "unpadded"),
    (WantedSizes(2, 1, past=7), "left-padded"),
)
# Room for all the special tokens of a large vocabulary.
_MANY_TOKENS: tuple[WantedSizes, Padding] = WantedSizes(4, 80), "unpadded"
# For the routes that those do not reach, such as the ones for keys beyond a window.
RARE: tuple[tuple[WantedSizes, Padding], ...] = (
    (WantedSizes(2, 9), "with an empty row"),
    (WantedSizes(1, 1, past=4200), "unpadded"),
    (WantedSizes(2, 2, past=4200), "unpadded"),
    (WantedSizes(1, 1100), "unpadded"),
    (WantedSizes(1, 1100), "right-padded"),
)
_NOISE_SCALES = (1, 1 / 4, 1 / 16)
_STEADY, _MUCH_STEADIER = TOLERANCES["float16"] / 10, 30


class Trial(NamedTuple):
    sample: Sample
    expected: Feed


def reference_session(path: Path, provider: str) -> Session:
    try:
        return Session(path, provider, exact=True, packs_weights=False)
    except RunError as error:
        raise FuseError(f"onnxruntime cannot load the original model: {error}") from error


def steady_the_noise(session: Runner, maker: InputMaker) -> None:
    """Turn the noise down if merely rounding it to float16 upsets the original's outputs.

    T5's decoder expects an encoder's states to be small, and is chaotic on noise of size 1.
    """
    errors = []
    for noise_scale in _NOISE_SCALES:
        maker.noise_scale = noise_scale
        sample, expected = maker.accepted(session, *USUAL[0])
        if not (rounded := maker.rounded(sample.feed)):
            break
        found = Comparison().of_outputs(expected, session.run(sample.feed | rounded))
        errors.append(max(each.error for each in found.values()))
        if errors[-1] <= _STEADY or errors[-1] < errors[0] / _MUCH_STEADIER:
            return
    maker.noise_scale = 1


def run_trials(
    session: Runner,
    maker: InputMaker,
    requests: Sequence[tuple[WantedSizes, Padding]] = USUAL,
    earlier: Sequence[Trial] = (),
) -> list[Trial]:
    """Run each request that the model takes in some form. Every other one has a new image size."""
    trials = list(earlier)
    requests = (*requests, _MANY_TOKENS) if maker.has_vocabulary and not earlier else requests
    for serial, (request, padding) in enumerate(requests):
        logger.info("Running the original model (%d)", len(trials) + 1)
        if trials and serial % 2:
            request = dataclasses.replace(request, avoided_extent=trials[0].sample.sizing.extent)
        try:
            trial = Trial(*maker.accepted(session, request, padding))
        except RunError:
            if not trials:
                raise
            continue  # Not every decoder takes every kind of step.
        if all(trial.sample.label != each.sample.label for each in trials):
            trials.append(trial)
    return trials[len(earlier) :]
