"""Six architectures from the held-out third of the census. No rule is tuned for them."""

import torch
import transformers as tf

from .family import DECODER, Family, configured, image_inputs, text_inputs


def _dpt(scale):
    model = tf.DPTForDepthEstimation(tf.DPTConfig())
    model.head.head[4].bias.fill_(0.1)  # Below zero, the last ReLU would leave nothing to compare.
    return model


def _sana(scale):
    from diffusers import SanaTransformer2DModel

    return SanaTransformer2DModel(num_layers=scale.size(4, 1))


def _sana_feed(scale):
    batch, side = scale.batch(8), scale.size(32, 16)
    return {
        "hidden_states": torch.randn(batch, 32, side, side),
        "encoder_hidden_states": torch.randn(batch, 300, 2304),
        "timestep": torch.ones(batch),
    }


FAMILIES = {
    "eurobert": Family(
        "EuroBERT",
        configured(tf.EuroBertModel, 12, pad_token_id=0, **DECODER),
        text_inputs(32, 512, "right-padded"),
        is_padded=True,
    ),
    "granite": Family(
        "Granite",
        configured(
            tf.GraniteModel,
            8,
            hidden_size=2048,
            intermediate_size=8192,
            num_key_value_heads=8,
            attention_multiplier=1 / 64,
            residual_multiplier=0.22,
            embedding_multiplier=12.0,
            **DECODER,
        ),
        text_inputs(4, 1024),
    ),
    "hiera": Family(
        "Hiera",
        lambda scale: tf.HieraModel(tf.HieraConfig()),
        image_inputs(64, 224),
        is_traced=True,
    ),
    "dpt": Family("DPT", _dpt, image_inputs(8, 384, 384), is_traced=True),
    "wavlm": Family(
        "WavLM",
        configured(tf.WavLMModel, 12),
        lambda scale: {"input_values": torch.randn(scale.batch(8), scale.size(160000, 32000))},
        is_traced=True,
    ),
    "sana": Family("Sana", _sana, _sana_feed, is_traced=True),
}
