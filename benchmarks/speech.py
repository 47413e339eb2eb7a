"""A decoding step of Whisper in a CUDA graph, beside a graph that is built by hand."""

import numpy as np
import onnx_ir as ir
import transformers

from models import exporting
from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import CUDA

from . import measure
from .by_hand import whisper_by_hand
from .measure import Row
from .subjects import Decoder

WHISPERS = {
    "whisper-tiny": Decoder(4, 384, 6, 6, 1536, vocabulary=51865, prompt=64),
    "whisper-small": Decoder(12, 768, 12, 12, 3072, vocabulary=51865, prompt=64),
}
EXPORTED, OURS, BY_HAND = "float32", "fast shared-cache, CUDA graph", "by hand, CUDA graph"
_CAPACITY, _FRAMES = 448, 1500


def _exported(sizes):
    model = exporting.build(
        "whisper",
        head=transformers.AutoModelForSpeechSeq2Seq,
        attn_implementation="eager",
        encoder_layers=0,
        decoder_layers=sizes.layers,
        d_model=sizes.width,
        decoder_attention_heads=sizes.heads,
        decoder_ffn_dim=sizes.inner,
    )
    return exporting.whisper_step(model).with_torchscript()


def _made(folder, name):
    paths = {
        each: folder / f"{name}-{at}.onnx" for at, each in enumerate((EXPORTED, OURS, BY_HAND))
    }
    if not paths[BY_HAND].exists():
        ir.save(model := _exported(WHISPERS[name]), paths[EXPORTED])
        ir.save(fuse_sdpa(model, fast=True, shared_cache=_CAPACITY), paths[OURS])
        ir.save(whisper_by_hand(WHISPERS[name]), paths[BY_HAND])
    return paths


def _feed(session, sizes, batch, variant):
    own = sizes.prompt if variant == EXPORTED else _CAPACITY
    random, feed = np.random.default_rng(0), {}
    for name in (each.name for each in session.native.get_inputs() if "past_key" in each.name):
        shape = (batch, sizes.heads, _FRAMES, sizes.head_size)
        feed[name] = random.random(shape, np.float32)[:, :, : own if "decoder" in name else None]
    feed["input_ids"] = np.full((batch, 1), 7)
    if variant == OURS:
        feed["past_sequence_length"] = np.array([sizes.prompt])
    if variant == BY_HAND:
        feed["last_keys"] = np.full(batch, sizes.prompt, np.int32)
    return feed


def _bound(path, sizes, batch, variant):
    """Return a run of one step, and its logits."""
    is_shared = variant != EXPORTED
    session = measure.open_session(path, CUDA, enable_cuda_graph=int(is_shared))
    aliases = {name: name.replace("present", "past_key_values") for name in session.outputs[1:]}
    binding = session.binding(_feed(session, sizes, batch, variant), aliases if is_shared else {})
    if variant == BY_HAND:
        binding.bind_cpu_input("total", total := np.array([_CAPACITY], np.int32))
        binding.kept_alive["total"] = total

    def run(options=None):
        session.native.run_with_iobinding(binding, options)
        binding.synchronize_outputs()

    run(measure.uncaptured())
    binding.bind_ortvalue_output("logits", logits := binding.get_outputs()[0])
    return run, logits


def _prepared(folder, name):
    paths, sizes = _made(folder, name), WHISPERS[name]

    def rows():
        for batch in (1, 8):
            bound = {
                variant: _bound(path, sizes, batch, variant) for variant, path in paths.items()
            }
            for variant, time in measure.in_turns({v: e[0] for v, e in bound.items()}).items():
                row = Row("speech", f"{name}, batch {batch}", variant, time)
                row.kernels = measure.launches_of(bound[variant][0])
                if variant == OURS:
                    row.error = measure.error_of(*(bound[e][1].numpy() for e in (EXPORTED, OURS)))
                yield row

    return rows


def run(folder, provider, wants):
    return measure.side_by_side(_prepared, [(folder, name) for name in WHISPERS if wants(name, "")])
