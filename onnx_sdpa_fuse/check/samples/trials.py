"""The inputs on which a model is checked, and what the original gives for them."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnx_sdpa_fuse.check.judging.comparison import compare
from onnx_sdpa_fuse.check.running.sessions import Feed, RunError, Runner
from onnx_sdpa_fuse.check.samples.dimensions import WantedSizes
from onnx_sdpa_fuse.check.samples.inputs import InputMaker, Padding, Sample
from onnx_sdpa_fuse.precisions import HALF

logger = logging.getLogger(__name__)
Request: TypeAlias = tuple[WantedSizes, Padding]
# Short inputs on both sides of any guard.
_PROMPTS: tuple[Request, ...] = (
    (WantedSizes(2, 11), "unpadded"),
    (WantedSizes(3, 13), "right-padded"),
    (WantedSizes(2, 37), "left-padded"),
    (WantedSizes(3, 13), "with a gap"),
)
# Several tokens onto a past, and one token.
_STEPS: tuple[Request, ...] = (
    (WantedSizes(2, 7, past=5), "ending in padding"),
    (WantedSizes(1, 3, past=8), "unpadded"),
    (WantedSizes(3, 4, past=9), "left-padded"),
    (WantedSizes(2, 1, past=7), "left-padded"),
    (WantedSizes(1, 1, past=6), "unpadded"),
)
# Room for all the special tokens of a large vocabulary.
_MANY_TOKENS: Request = WantedSizes(4, 80), "unpadded"
# One input of real size. A decoder reaches late positions most cheaply through its past.
_LONG_PROMPT: Request = WantedSizes(1, 512, is_real=True), "unpadded"
_LONG_PAST: Request = WantedSizes(1, 1, past=2040, is_real=True), "unpadded"
# For the routes that those do not reach, such as the ones for keys beyond a window.
RARE: tuple[Request, ...] = (
    (WantedSizes(2, 9), "with an empty row"),
    (WantedSizes(1, 1, past=4200), "unpadded"),
    (WantedSizes(2, 2, past=4200), "unpadded"),
    (WantedSizes(1, 1100), "unpadded"),
    (WantedSizes(1, 1100), "right-padded"),
)
_NOISE_SCALES = (1, 1 / 4, 1 / 16)
_STEADY, _MUCH_STEADIER = HALF.check_tolerance / 10, 30


class Trial(NamedTuple):
    sample: Sample
    expected: Feed


def steady_the_noise(session: Runner, maker: InputMaker) -> None:
    """Turn the noise down if merely rounding it to float16 upsets the original's outputs.

    T5's decoder expects an encoder's states to be small, and is chaotic on noise of size 1.
    Only a decoder's inputs have a size that nobody knows. Other noise is as large as real data.
    """
    if not (maker.interface.pasts or maker.dimensions.is_decoder_of_an_encoder):
        return
    errors = []
    first_request = _STEPS[-1] if maker.interface.encoder_keys else _PROMPTS[0]
    for noise_scale in _NOISE_SCALES:
        maker.noise_scale = noise_scale
        sample, expected = maker.accepted(session, *first_request)
        if not (rounded := maker.rounded(sample.feed)):
            break
        actual = session.run(sample.feed | rounded)
        errors.append(max(compare(want, actual[name]).error for name, want in expected.items()))
        if errors[-1] <= _STEADY or errors[-1] < errors[0] / _MUCH_STEADIER:
            return
    maker.noise_scale = 1


def usual_requests(maker: InputMaker) -> list[Request]:
    """Return the few inputs that exercise a model. The one of real size comes last."""
    if not maker.interface.pasts:
        return [*_PROMPTS, _LONG_PROMPT]
    return [*_PROMPTS, *_STEPS, *([_MANY_TOKENS] if maker.has_vocabulary else []), _LONG_PAST]


def requests_of_at_least(queries: int, maker: InputMaker) -> list[Request]:
    """Return inputs with more queries than the usual ones have, on both sides of any guard."""
    prompt: Request = WantedSizes(1, queries + 9), "unpadded"
    if not maker.interface.pasts:
        return [prompt, (WantedSizes(2, queries + 3), "right-padded")]
    return [prompt, (WantedSizes(2, queries + 3, past=5), "unpadded")]


def run_trials(
    session: Runner, maker: InputMaker, requests: Sequence[Request], earlier: Sequence[Trial] = ()
) -> list[Trial]:
    """Run each request that the model takes in some form. Every other one has a new image size."""
    trials, first_error = list(earlier), None
    for serial, (request, padding) in enumerate(requests):
        logger.info("Running the original model: input %d", len(trials) + 1)
        if trials and serial % 2:
            request = dataclasses.replace(request, avoided_extent=trials[0].sample.sizing.extent)
        known = {each.sample.label for each in trials}
        try:
            trial = Trial(*maker.accepted(session, request, padding, known))
        except RunError as error:
            first_error = first_error or error
            continue  # Not every decoder takes every kind of step.
        if trial.sample.label not in known:
            trials.append(trial)
    if first_error and not trials:
        raise first_error
    return trials[len(earlier) :]
