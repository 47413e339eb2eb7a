"""Published models on the CPU, quantised by onnxruntime before this tool and after it."""

import functools
import shutil
import statistics
import subprocess
import sys

import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from models import exporting
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running.sessions import Session
from onnx_sdpa_fuse.check.timing.benchmark import milliseconds
from onnx_sdpa_fuse.cli import main

from . import measure
from .measure import Row

_ENCODER, _DECODER = "Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_FOR_ENCODER = "--device cpu --layers --skip-padding"
_FOR_DECODER = "--fast --device cpu --shared-cache 512"
_EXACT = "4 bits with float activations, then fused"
_TEXT = (
    "A river carries sand from the hills to the sea. Where it slows, the sand settles, and over"
    " the years a delta grows. People have farmed such land for thousands of years, because each"
    " flood leaves new soil behind. Today dams hold much of that soil back, and many deltas sink. "
    "Bread needs only flour, water, salt and time. Yeast feeds on the starch and fills the dough"
    " with gas, while kneading builds a web of protein that traps it. In the oven the loaf rises"
    " once more, and its crust turns brown as sugars react. Bakers tap the bottom to hear whether"
    " it is done. A telescope gathers more light than the eye can, so faint objects come into"
    " view. Early ones used lenses, which split white light into colours and blurred the picture."
    " Mirrors solved that, and could be made far larger. The biggest now stand on dry mountains,"
    " or fly above the air altogether. Chess reached Europe about a thousand years ago. Its queen"
    " was at first a weak piece that moved one square at a time, and games were slow. When she"
    " gained her present powers, players had to rethink every opening, and printed books soon"
    " spread the new ideas from Spain to Italy and beyond. Bees tell each other where flowers are"
    " by dancing on the comb. The angle of the dance gives the direction, measured from the sun,"
    " and its length gives the distance. "
)
_INT8_ACTIVATIONS, _FLOAT_ACTIVATIONS = 4, 1  # Levels of accuracy of MatMulNBits.
_PROMPT, _STEPS, _STEPS_IN_A_TURN = 64, 200, 10


def _fused(source, target, flags):
    if not target.exists():
        assert main([str(source), str(target), *flags.split(), "--quiet"]) == 0
    return target


def _in_int8(source, target):
    quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], per_channel=True)
    return target


def _encoder_feed():
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids = np.array(tokenizer(_TEXT)["input_ids"])
    mask = measure.token_mask(8, 256, "right-padded")
    rows = np.stack([np.roll(ids, 7 * row)[:256] for row in range(len(mask))]) * mask
    return {"input_ids": rows, "attention_mask": mask, "token_type_ids": mask * 0}


def _encoder_rows(folder):
    """The error is the distance from float32 at real tokens, as a share of its norm."""
    from huggingface_hub import hf_hub_download

    source = hf_hub_download(_ENCODER, "onnx/model.onnx")
    fused = _fused(source, folder / "minilm-fused.onnx", _FOR_ENCODER)
    int8 = _in_int8(source, folder / "minilm-int8.onnx")
    paths = {
        "float32": source,
        "float32, fused": fused,
        "int8": int8,
        "int8, then fused": _fused(int8, folder / "minilm-int8-fused.onnx", _FOR_ENCODER),
        "fused, then int8": _in_int8(fused, folder / "minilm-fused-int8.onnx"),
    }
    feed, sessions = _encoder_feed(), {name: Session(path, HOST) for name, path in paths.items()}
    real = feed["attention_mask"] != 0
    states = {name: each.run(feed)["last_hidden_state"][real] for name, each in sessions.items()}
    for name, time in measure.in_turns({n: e.bound(feed) for n, e in sessions.items()}).items():
        error = np.linalg.norm(states[name] - states["float32"]) / np.linalg.norm(states["float32"])
        yield Row("quantised", "MiniLM 8x256, right-padded", name, time, error=float(error))


def _exported_decoder(target):
    if not target.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(_DECODER, dtype=torch.float32)
        # A quantiser takes only stored matrices, and a tied head is the embedding, transposed.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.config.save_pretrained(target)
        exporting.with_cache(model.eval()).with_dynamo().save(target / "model.onnx")
    return target


def _in_4_bits(source, target, level=_INT8_ACTIVATIONS):
    """By default, with the settings of onnxruntime-genai's builder."""
    if not target.exists():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("model.onnx*"))
        quantiser = MatMulNBitsQuantizer(
            onnx.load(source / "model.onnx"), block_size=32, is_symmetric=True, accuracy_level=level
        )
        quantiser.process()
        onnx.save(quantiser.model.model, target / "model.onnx")
    return target


def _built_by_genai(target):
    if not target.exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", _DECODER]
        command += ["-p", "int4", "-e", "cpu", "-o", target, "-c", target.with_name("cache")]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
    return target


def _top_tokens(path, ids):
    """Return what a model with a growing cache expects after each of `ids`, in one run."""
    session, ones = Session(path, HOST), np.ones((1, len(ids)), np.int64)
    feed = {"input_ids": ids[None], "attention_mask": ones, "position_ids": ones.cumsum(1) - 1}
    for each in session.native.get_inputs()[len(feed) :]:
        feed[each.name] = np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
    return session.run(feed)["logits"][0].argmax(-1)


class _Forced:
    """Steps in onnxruntime-genai, each on a given token."""

    def __init__(self, folder, ids):
        import onnxruntime_genai as genai

        self._model = genai.Model(str(folder))
        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=512)
        self._generator = genai.Generator(self._model, settings)
        self._generator.append_tokens(ids[:_PROMPT])
        self._rest, self.times, self.tops = iter(ids[_PROMPT:]), [], []

    def step(self):
        run = functools.partial(self._generator.append_tokens, [next(self._rest)])
        self.times.append(milliseconds(run))
        self.tops.append(self._generator.get_logits().argmax())


def _decoder_rows(folder):
    source = _exported_decoder(folder / "smollm2")
    small = _in_4_bits(source, folder / "smollm2-4")
    exact = _in_4_bits(source, folder / "smollm2-exact", _FLOAT_ACTIVATIONS)
    fused = _fused(source, folder / "smollm2-fused", _FOR_DECODER)
    folders = {
        "4 bits, then fused": _fused(small, folder / "smollm2-4-fused", _FOR_DECODER),
        "fused, then 4 bits": _in_4_bits(fused, folder / "smollm2-fused-4"),
        "genai builder": _built_by_genai(folder / "smollm2-built"),
        _EXACT: _fused(exact, folder / "smollm2-exact-fused", _FOR_DECODER),
    }
    ids = transformers.AutoTokenizer.from_pretrained(_DECODER)(_TEXT)["input_ids"]
    ids = np.array(ids[: _PROMPT + _STEPS])
    loops = {name: _Forced(each, ids) for name, each in folders.items()}
    for _ in range(_STEPS // _STEPS_IN_A_TURN):
        for loop in loops.values():
            for _ in range(_STEPS_IN_A_TURN):
                loop.step()
    for name, loop in loops.items():
        expected = _top_tokens((exact if name == _EXACT else small) / "model.onnx", ids)[_PROMPT:]
        note = f"the 4-bit original's top token at {sum(expected == loop.tops)} of {_STEPS}"
        yield Row("quantised", "SmolLM2, a step", name, statistics.median(loop.times), note=note)


def run(folder, provider, wants):
    for name, rows in (("minilm", _encoder_rows), ("smollm2", _decoder_rows)):
        yield from rows(folder) if wants(name, "") else ()
