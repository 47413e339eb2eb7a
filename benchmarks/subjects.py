"""The models under test: published architectures and sizes, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import transformers

from models import exporting


class Subject(NamedTuple):
    export: Callable  # From a torch type to an `exporting.Export`.
    is_traced: bool = False  # By the TorchScript exporter at opset 17; else by dynamo at 20.
    signal: tuple[str, tuple[int, ...]] | None = None  # The input of a model that takes no text.
    family: str | None = None  # As onnxruntime.transformers calls it, if it knows it.


class Decoder(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    prompt: int

    @property
    def head_size(self):
        return self.width // self.heads

    def built(self, dtype):
        return exporting.build(
            "llama",
            head=transformers.AutoModelForCausalLM,
            dtype=dtype,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            intermediate_size=self.inner,
            vocab_size=self.vocabulary,
            max_position_embeddings=4096,
        )


def _text(model_type, *, is_traced=False, family=None, **settings):
    def export(dtype):
        return exporting.for_text(exporting.build(model_type, dtype=dtype, **settings))

    return Subject(export, is_traced, family=family)


def _signal(build, name, shape, **settings):
    def export(dtype):
        return exporting.for_fixed_size(build(dtype), name, shape)

    return Subject(export, signal=(name, shape), **settings)


def _images(model_type, side, **settings):
    def build(dtype):
        return exporting.build(model_type, dtype=dtype)

    return _signal(build, "pixel_values", (3, side, side), **settings)


def _whisper_encoder(dtype):
    sizes = {"encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    return exporting.build("whisper", dtype=dtype, d_model=768, decoder_layers=0, **sizes).encoder


_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_DEBERTA_V3 = _BASE | {
    "intermediate_size": 3072,
    "vocab_size": 8192,
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}
_QWEN3 = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 8192,
}
_T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
DECODERS = {
    # onnxruntime-genai's builder would take an MLP as wide as the vocabulary for the head.
    "llama-1b": Decoder(16, 2048, 32, 8, 8192, vocabulary=8064, prompt=1024),
    "smollm2": Decoder(30, 576, 9, 3, 1536, vocabulary=49152, prompt=256),
}
SUBJECTS = {
    "bert": _text("bert", family="bert"),
    # Traced in float16, its SDPA form gives a model of mixed types that does not load.
    "bert-traced": _text("bert", is_traced=True, family="bert", attn_implementation="eager"),
    "modernbert": _text("modernbert"),
    "gpt2": _text("gpt2", family="gpt2"),
    "qwen3": _text("qwen3", **_QWEN3),
    "mpnet": _text("mpnet", is_traced=True),
    "deberta": _text("deberta-v2", is_traced=True, **_DEBERTA_V3),
    "t5": _text("t5", is_traced=True, head=transformers.AutoModelForTextEncoding, **_T5_BASE),
    "vit": _images("vit", 224, family="vit"),
    "swin": _images("swin", 224, is_traced=True),
    "sam": _images("sam_vision_model", 1024, is_traced=True),
    "whisper": _signal(_whisper_encoder, "input_features", (80, 3000), family="bart"),
} | {
    name: Subject(lambda dtype, decoder=decoder: exporting.with_cache(decoder.built(dtype)))
    for name, decoder in DECODERS.items()
}
