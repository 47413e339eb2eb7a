"""Families with relative positions, partial rotary embeddings, windows and 1-D convolutions."""

import torch
import transformers as tf

from .family import DECODER, Family, configured, image_inputs, text_inputs

_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_PADDED = text_inputs(32, 512, "right-padded")


def _sd3(scale):
    from diffusers import SD3Transformer2DModel

    return SD3Transformer2DModel(
        num_layers=scale.layers(6), num_attention_heads=24, caption_projection_dim=1536
    )


def _sd3_feed(scale):
    side = scale.size(128, 32)
    return {
        "hidden_states": torch.randn(2, 16, side, side),
        "encoder_hidden_states": torch.randn(2, 333, 4096),
        "pooled_projections": torch.randn(2, 2048),
        "timestep": torch.ones(2),
    }


def _sdxl(scale):
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=scale.size((320, 640, 1280), (320, 320, 320)),
        down_block_types=["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
        up_block_types=[*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
        layers_per_block=1,
        transformer_layers_per_block=(1, 1, scale.size(2, 1)),
        attention_head_dim=scale.size((5, 10, 20), 5),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )


def _sdxl_feed(scale):
    side = scale.size(128, 32)
    return {
        "sample": torch.randn(2, 4, side, side),
        "timestep": torch.ones(2),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
    }


class _RtDetrEncoder(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.model = tf.RTDetrModel(tf.RTDetrConfig(decoder_layers=1))

    def forward(self, pixel_values):
        return self.model(pixel_values).encoder_last_hidden_state[-1:]


FAMILIES = {
    "nomic": Family("NomicBERT", configured(tf.NomicBertModel, 12), _PADDED, is_padded=True),
    "deberta": Family(
        "DeBERTa-v3",
        configured(
            tf.DebertaV2Model,
            12,
            vocab_size=8192,
            relative_attention=True,
            position_buckets=256,
            pos_att_type=["p2c", "c2p"],
            share_att_key=True,
            position_biased_input=False,
            norm_rel_ebd="layer_norm",
            **_BASE,
        ),
        _PADDED,
        is_traced=True,
        is_padded=True,
    ),
    "embedding-gemma": Family(
        "EmbeddingGemma",
        configured(
            tf.Gemma3TextModel,
            12,
            hidden_size=768,
            intermediate_size=1152,
            num_attention_heads=3,
            num_key_value_heads=1,
            sliding_window=512,
            use_bidirectional_attention=True,
            pad_token_id=0,
            **DECODER,
        ),
        text_inputs(32, 1024, "right-padded"),
        is_padded=True,
    ),
    "lfm2": Family(
        "LFM2",
        configured(
            tf.Lfm2Model,
            8,
            hidden_size=1024,
            intermediate_size=6656,
            num_attention_heads=16,
            full_attn_idxs=[1, 4, 7],
            **DECODER,
        ),
        text_inputs(8, 1024),
    ),
    "dinov3": Family(
        "DINOv3",
        configured(tf.DINOv3ViTModel, 12, num_register_tokens=4, **_BASE),
        image_inputs(16, 512),
    ),
    "rt-detr": Family(
        "RT-DETR's encoder", _RtDetrEncoder, image_inputs(8, 640, 256), is_traced=True
    ),
    "hubert": Family(
        "HuBERT-large",
        configured(
            tf.HubertModel,
            12,
            hidden_size=1024,
            num_attention_heads=16,
            intermediate_size=4096,
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
            conv_bias=True,
        ),
        lambda scale: {"input_values": torch.randn(scale.batch(8), scale.size(160000, 32000))},
        is_traced=True,
    ),
    "parakeet": Family(
        "Parakeet",
        configured(tf.ParakeetEncoder, 8),
        lambda scale: {"input_features": torch.randn(scale.batch(16), scale.size(3000, 600), 80)},
    ),
    "sd3": Family("SD3", _sd3, _sd3_feed, is_traced=True),
    "sdxl": Family("SDXL's UNet", _sdxl, _sdxl_feed, is_traced=True),
}
