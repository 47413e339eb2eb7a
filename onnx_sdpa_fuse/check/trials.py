"""The inputs on which a model is checked, and what the original gives for them."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_sdpa_fuse.check.comparison import TOLERANCES, Comparison
from onnx_sdpa_fuse.check.dimensions import Wish
from onnx_sdpa_fuse.check.inputs import InputMaker, Padding, Sample
from onnx_sdpa_fuse.check.sessions import Feed, RunError, Runner, Session
from onnx_sdpa_fuse.errors import FuseError

logger = logging.getLogger(__name__)
# A prompt, several tokens onto a past and one token, each on both sides of any guard.
USUAL: tuple[tuple[Wish, Padding], ...] = (
    (Wish(2, 11), "unpadded"),
    (Wish(3, 13), "right-padded"),
    (Wish(2, 37), "left-padded"),
    (Wish(2, 7, past=5), "unpadded"),
    (Wish(3, 4, past=9), "left-padded"),
    (Wish(1, 1, past=6), "unpadded"),
    (Wish(2, 1, past=7), "left-padded"),
)
# Room for all the telling tokens of a large vocabulary.
_MANY_TOKENS: tuple[Wish, Padding] = Wish(4, 80), "unpadded"
# For the routes that those do not reach, such as the ones for keys beyond a window.
RARE: tuple[tuple[Wish, Padding], ...] = (
    (Wish(2, 9), "with an empty row"),
    (Wish(1, 1, past=4200), "unpadded"),
    (Wish(2, 2, past=4200), "unpadded"),
    (Wish(1, 1100), "unpadded"),
    (Wish(1, 1100), "right-padded"),
)
_LOUDNESSES = (1, 1 / 4, 1 / 16)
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
    for loudness in _LOUDNESSES:
        maker.loudness = loudness
        sample, expected = maker.accepted(session, *USUAL[0])
        if not (rounded := maker.rounded(sample.feed)):
            break
        found = Comparison().of_outputs(expected, session.run(sample.feed | rounded))
        errors.append(max(each.error for each in found.values()))
        if errors[-1] <= _STEADY or errors[-1] < errors[0] / _MUCH_STEADIER:
            return
    maker.loudness = 1


def run_trials(
    session: Runner,
    maker: InputMaker,
    wishes: Sequence[tuple[Wish, Padding]] = USUAL,
    earlier: Sequence[Trial] = (),
) -> list[Trial]:
    """Each wish that the model takes in some form, once. Every other one has another image size."""
    trials = list(earlier)
    wishes = (*wishes, _MANY_TOKENS) if maker.has_vocabulary and not earlier else wishes
    for serial, (wish, padding) in enumerate(wishes):
        logger.info("Running the original model (%d)", len(trials) + 1)
        if trials and serial % 2:
            wish = dataclasses.replace(wish, avoided_extent=trials[0].sample.sizing.extent)
        try:
            trial = Trial(*maker.accepted(session, wish, padding))
        except RunError:
            if not trials:
                raise
            continue  # Not every decoder takes every kind of step.
        if all(trial.sample.label != each.sample.label for each in trials):
            trials.append(trial)
    return trials[len(earlier) :]
