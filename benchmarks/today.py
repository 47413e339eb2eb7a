"""Experts, hybrids and T5 through `--fast --shared-cache`, beside graphs that are built by hand.

FOLDER holds the exports that `benchmarks.today_models` writes. This needs no transformers.
"""

import argparse
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.running import sessions

from . import measure, seeded
from .measure import Row
from .today_by_hand import stack_by_hand

EXPORTED, OURS, BY_HAND = "float32", "fast shared-cache", "by hand"
_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(int32)": torch.int32,
    "tensor(int64)": torch.int64,
}
_SECONDS_TO_CONVERT = 100
# An export unrolls its delta rule for one chunk, and copies its experts for each token.
_MOST_EXPORTED_TOKENS = 64


def _path(scratch, stack, variant):
    return scratch / f"{stack}-{variant.replace(' ', '_')}.onnx"


def _convert(source, path, capacity, provider):
    """Return what the command prints. If it fails, that is kept in place of the model."""
    command = [sys.executable, "-m", "onnx_sdpa_fuse", source, path, "--fast"]
    command += ["--shared-cache", str(capacity), "--device", provider.memory]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_CONVERT)
        printed = done.stdout + done.stderr
    except subprocess.TimeoutExpired:
        printed = f"The conversion takes over {_SECONDS_TO_CONVERT} s."
    if not path.exists():
        path.with_suffix(".error").write_text(printed)
    return printed


def _make_ours(export, scratch, stack, capacity):
    onnx.save(seeded.load_filled(export), source := _path(scratch, stack, EXPORTED))
    start, provider = time.monotonic(), sessions.provider_here(CUDA)
    printed = _convert(source, _path(scratch, stack, OURS), capacity, provider)
    return f"{stack}, converted in {time.monotonic() - start:.0f} s:\n{printed}"


def _make_by_hand(export, scratch, stack, capacity):
    dtype = ir.DataType.FLOAT16 if sessions.provider_here(CUDA) == CUDA else ir.DataType.FLOAT
    model = stack_by_hand(seeded.Checkpoint.of(seeded.load_emptied(export)), dtype, capacity)
    ir.save(model, _path(scratch, stack, BY_HAND))


def _random(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


class _Conversation:
    """A prompt, and one step after it. Either can be run again, with the same result."""

    def __init__(self, session, config, batch, prompt, is_shared):
        self._native, self._device = session.native, session.provider.memory
        self._config, self._batch, self._prompt, self._is_shared = config, batch, prompt, is_shared
        self._inputs = {each.name: each for each in self._native.get_inputs()}
        self._ids = _random("ids").integers(config["vocab_size"], size=(batch, prompt + 1))
        self._presents = {
            name: self._first_past(name) for name in self._inputs if name.startswith("past_key")
        }

    def _tensor(self, name, array):
        device = "cpu" if name == "total" else self._device
        tensor = torch.from_numpy(np.array(array, order="C"))
        return tensor.to(device, _TYPES[self._inputs[name].type])

    def _first_past(self, name):
        declared = self._inputs[name].shape[1:]
        if ".encoder." not in name:
            sizes = (size if isinstance(size, int) else 0 for size in declared)
            return self._tensor(name, np.zeros((self._batch, *sizes), np.float32))
        shape = self._batch, self._prompt, self._config["num_heads"], self._config["d_kv"]
        rows = _random(name).standard_normal(shape, np.float32)
        is_by_head = len(declared) == 3
        return self._tensor(
            name, rows.swapaxes(1, 2) if is_by_head else rows.reshape(*shape[:2], -1)
        )

    def _feed(self, past, total):
        """Whatever any of the models may ask for. A CUDA graph needs a mask of one width."""
        batch, new = self._batch, np.arange(past, total)
        width = 2 * self._prompt if self._is_shared and past else total
        feed = {
            "input_ids": self._ids[:, past:total],
            "attention_mask": np.tile(np.arange(width) < total, (batch, 1)),
            "position_ids": np.tile(new, (batch, 1)),
            "encoder_attention_mask": np.ones((batch, self._prompt)),
            "past_sequence_length": [past],
            # The graphs that are built by hand take these instead.
            "is_real": np.ones((batch, len(new), 1)),
            "positions": new[None, :, None],
            "last_keys": [total - 1] * batch,
            "total": [width],
            "past_lengths": [past] * batch,
            "key_lengths": [total] * batch,
            "encoder_lengths": [self._prompt] * batch,
        }
        return {name: self._tensor(name, feed[name]) for name in feed if name in self._inputs}

    def _present(self, name, past, total):
        if name.endswith("_state"):
            return torch.empty_like(past)
        if self._is_shared:
            return past
        return past.new_empty(*past.shape[:2], total, past.shape[3])

    def _bound(self, past, total, options):
        inputs = self._feed(past, total) | self._presents
        head, *others = self._native.get_outputs()
        shape = self._batch, total - past, self._config["vocab_size"]
        outputs = {head.name: torch.empty(shape, dtype=_TYPES[head.type], device=self._device)}
        for each in others:
            name = each.name.replace("present", "past_key_values")
            outputs[each.name] = self._presents[name] = self._present(name, inputs[name], total)
        binding = self._native.io_binding()
        binding.kept_alive = inputs, outputs
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                measure.bind_tensor(bind, name, tensor)
        if self._device == "cuda":
            torch.cuda.synchronize()

        def run():
            sessions.attempt(lambda: self._native.run_with_iobinding(binding, options))
            binding.synchronize_outputs()

        run()
        return run, outputs[head.name].float().cpu().numpy()

    def prompt(self):
        """Run it. Return a function that does so again, and the logits."""
        return self._bound(0, self._prompt, measure.uncaptured())

    def logits_in_pieces(self):
        """Run the prompt a few tokens at a time, and return its logits."""
        edges = [*range(0, self._prompt, _MOST_EXPORTED_TOKENS), self._prompt]
        pieces = (self._bound(*each, None)[1] for each in itertools.pairwise(edges))
        return np.concatenate(list(pieces), axis=1)

    def step(self):
        return self._bound(self._prompt, self._prompt + 1, None)


def _rows(case, results, expected, counts_kernels):
    """`results` holds each variant's run and logits."""
    times = measure.in_turns({variant: run for variant, (run, _) in results.items()})
    for variant, (run, logits) in results.items():
        row, notes = Row("today", case, variant, times[variant]), []
        if variant == OURS and BY_HAND in times:
            notes.append(f"{times[OURS] / times[BY_HAND]:.2f} times by hand")
        if expected is not None:
            row.error = measure.error_of(expected, logits)
            # Rounding gives a few tokens other experts, and those then decide the largest error.
            errors = np.abs(logits - expected).max(-1) / np.abs(expected).max()
            notes += (
                [f"median token's error {np.median(errors):.1e}"] if logits.shape[1] > 1 else []
            )
        if torch.cuda.is_available():
            row.kernels = measure.launches_of(run)
            row.kernels += f" [{measure.launch_counts(run)}]" if counts_kernels else ""
        row.note = "; ".join(notes)
        yield row


def _prepared(scratch, export, given, case):
    (stack, batch), provider = case, sessions.provider_here(CUDA)
    config = seeded.Checkpoint.of(seeded.load_emptied(export)).config
    results, expected, failures = {"prompt": {}, "step": {}}, {}, []
    for variant in (OURS, BY_HAND, EXPORTED):
        is_shared = variant != EXPORTED
        settings = {"enable_cuda_graph": 1} if is_shared and provider == CUDA else {}
        try:
            session = measure.open_session(_path(scratch, stack, variant), provider, **settings)
            conversation = _Conversation(session, config, batch, given.prompt, is_shared)
            if is_shared:
                results["prompt"][variant] = conversation.prompt()
                results["step"][variant] = conversation.step()
            else:
                expected["prompt"] = conversation.logits_in_pieces()
                _, expected["step"] = conversation.step()
        except FuseError as error:
            note = "fails: " + " ".join(str(error).split())[-300:]
            failures.append(Row("today", f"{stack}, batch {batch}", variant, note=note))

    def rows():
        yield from failures
        for part, found in results.items():
            title = f"{stack}, {part}, batch {batch}"
            yield from _rows(title, found, expected.get(part), given.kernels)

    return rows


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stacks", nargs="*", help="default: all in the folder")
    parser.add_argument("--prompt", type=int, default=512, help="the cache holds twice as many")
    parser.add_argument("--kernels", action="store_true", help="list every kernel with its count")
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    return parser.parse_args()


def main():
    given, rows = _arguments(), []
    exports = {path.name.split(".")[0]: path for path in sorted(given.folder.glob("*.onnx.xz"))}
    exports = {stack: exports[stack] for stack in given.stacks or exports}
    measure.quiet()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with measure.new_processes(os.cpu_count()) as pool:
            making = [
                pool.submit(make, export, scratch, stack, 2 * given.prompt)
                for make in (_make_ours, _make_by_hand)
                for stack, export in exports.items()
            ]
            print(*filter(None, (each.result() for each in making)), sep="\n", flush=True)
        cases = [(stack, batch) for stack in exports for batch in (1, 8)]
        jobs = [(scratch, exports[case[0]], given, case) for case in cases]
        for row in measure.side_by_side(_prepared, jobs):
            print(row, flush=True)
            rows.append(dataclasses.asdict(row))
    if given.out:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        results = {"device": device, "onnxruntime": sessions.onnxruntime().__version__}
        given.out.write_text(json.dumps(results | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
