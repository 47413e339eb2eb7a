"""Run the original and the fused model, and compare every output."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from onnx_sdpa_fuse.backends.device import Device, Provider
from onnx_sdpa_fuse.backends.devices.registry import device_named
from onnx_sdpa_fuse.check.judging.judge import Judge
from onnx_sdpa_fuse.check.judging.noise import rounding_nodes
from onnx_sdpa_fuse.check.judging.reference import Reference
from onnx_sdpa_fuse.check.judging.unrounded import count_codes, remove_rounding
from onnx_sdpa_fuse.check.judging.verification import Verification
from onnx_sdpa_fuse.check.running.sessions import (
    ModelSource,
    as_file,
    holding_the_device,
    provider_here,
    scratch_folder,
)
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.report.stamp import stamped_device

logger = logging.getLogger(__name__)
_NOISY = "errors within the quantisation noise, as"


def verify(
    original: ModelSource,
    fused: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Array] | None = None,
    device: str | None = None,
) -> Verification:
    """Compare two models on `device` if it works here, and else on the CPU.

    By default, that is the device for which `fused` was made.
    `dims` fixes named dimensions, and `inputs` supplies some or all inputs; the rest are made up.
    Raises `FuseError` if the original cannot be run.
    """
    with scratch_folder() as scratch:
        first, second = as_file(original, scratch, "original"), as_file(fused, scratch, "fused")
        wanted = device_named(device or stamped_device(loading.load(second)))
        verifier = Verifier(
            first, provider_here(wanted.provider), dims, inputs, first.parent, scratch
        )
        return verifier.verify(second, wanted)


class Verifier:
    """Gives the verdict on results of one original, for `verify` and for the trial of float16."""

    def __init__(
        self,
        original: Path,
        provider: Provider,
        dims: Mapping[str, int] | None,
        inputs: Mapping[str, Array] | None,
        folder: Path | None,
        scratch: Path,
    ) -> None:
        """`folder` may hold the settings of the model."""
        self._original, self._held = original, holding_the_device(provider)
        self._reference_for = functools.partial(
            Reference,
            provider=provider,
            dims=dims or {},
            inputs=inputs or {},
            folder=folder,
            scratch=scratch,
        )
        self.reference = self._reference_for(original)

    def verify(
        self, result: Path, device: Device | None = None, *, is_trial: bool = False
    ) -> Verification:
        """Judge `result`, also for what `device` would do to it if the check runs elsewhere.

        A trial fails as soon as the outputs do, and does not look for the block to blame.
        """
        is_absent = device is not None and device.provider != self.reference.provider
        judge = functools.partial(Judge, absent=device if is_absent else None, is_trial=is_trial)
        with scratch_folder() as scratch:
            found = judge(self.reference, result, scratch).judge()
            if not (found.passed and found.quantisation_noise):
                return found
            models = loading.load(self._original), loading.load(result)
            for each in models:
                functions.inline(each)
            if count_codes(models[0]) != count_codes(models[1]):
                return _with_note(found, f"{_NOISY} the models have different weights")
            logger.info("Comparing again, with activations in floats")
            for each in models:
                remove_rounding(each)
            first, second = (as_file(each, scratch, "unrounded") for each in models)
            exact = judge(self._reference_for(first), second, scratch).judge()
        if exact.quantisation_noise and (left := rounding_nodes(models[0])):
            exact = _with_note(exact, f"{_NOISY} the rounding of {left[0].op_type} had to stay")
        return dataclasses.replace(exact, quantisation_noise=found.quantisation_noise)


def _with_note(found: Verification, unchecked: str) -> Verification:
    return dataclasses.replace(found, unchecked=(*found.unchecked, unchecked))
