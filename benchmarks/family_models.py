"""Model families at their published widths, with seeded random weights, and their inputs."""

import torch
import transformers as tf

from .family import DECODER, Family, configured, image_inputs, text_inputs


def _segformer(scale):
    depths = [scale.size(each, 1) for each in (3, 4, 6, 3)]
    settings = {"hidden_sizes": [64, 128, 320, 512], "decoder_hidden_size": 768, "num_labels": 150}
    return tf.SegformerForSemanticSegmentation(tf.SegformerConfig(depths=depths, **settings))


def _depth(scale):
    model = tf.DepthAnythingForDepthEstimation(tf.DepthAnythingConfig())
    model.head.conv3.bias.fill_(0.1)  # Below zero, the last ReLU would leave nothing to compare.
    return model


def _unet(scale):
    from diffusers import UNet2DConditionModel

    widths = scale.size((320, 640, 1280, 1280), (128, 128, 256, 256))
    return UNet2DConditionModel(
        cross_attention_dim=768, block_out_channels=widths, layers_per_block=scale.size(2, 1)
    )


def _unet_feed(scale):
    batch, side = scale.batch(8), scale.size(64, 32)
    return {
        "sample": torch.randn(batch, 4, side, side),
        "timestep": torch.ones(batch),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }


class _VaeDecoder(torch.nn.Module):
    def __init__(self, scale):
        from diffusers import AutoencoderKL

        super().__init__()
        self.vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=scale.size(2, 1),
        )

    def forward(self, z):
        return self.vae.decode(z)


class _Flux(torch.nn.Module):
    WORDS = 256

    def __init__(self, scale):
        from diffusers import FluxTransformer2DModel

        super().__init__()
        self.model = FluxTransformer2DModel(
            num_layers=scale.size(3, 1),
            num_single_layers=scale.size(6, 1),
            num_attention_heads=12,
            joint_attention_dim=1024,
        )
        places = torch.randint(0, 64, (self.WORDS + scale.size(4096, 256), 3))
        self.register_buffer("places", places.float())

    def forward(self, x, words, pooled, timestep):
        of_words, of_pixels = self.places[: self.WORDS], self.places[self.WORDS :]
        return self.model(x, words, pooled, timestep, of_pixels, of_words)


def _flux_feed(scale):
    return {
        "x": torch.randn(2, scale.size(4096, 256), 64),
        "words": torch.randn(2, _Flux.WORDS, 1024),
        "pooled": torch.randn(2, 768),
        "timestep": torch.ones(2) / 2,
    }


def _dit(scale):
    from diffusers import DiTTransformer2DModel

    return DiTTransformer2DModel(num_layers=scale.size(8, 1), sample_size=scale.size(64, 16))


def _dit_feed(scale):
    batch, side = scale.batch(8), scale.size(64, 16)
    return {
        "hidden_states": torch.randn(batch, 4, side, side),
        "timestep": torch.ones(batch),
        "class_labels": torch.arange(batch),
    }


_PADDED = text_inputs(32, 512, "right-padded")
FAMILIES = {
    "roberta": Family(
        "RoBERTa",
        configured(tf.RobertaModel, 12, max_position_embeddings=514),
        _PADDED,
        is_padded=True,
    ),
    "modernbert": Family("ModernBERT", configured(tf.ModernBertModel, 22), _PADDED, is_padded=True),
    "qwen3-embed": Family(
        "Qwen3-Embedding",
        configured(
            tf.Qwen3Model,
            14,
            hidden_size=1024,
            intermediate_size=3072,
            num_attention_heads=16,
            num_key_value_heads=8,
            **DECODER,
        ),
        text_inputs(32, 512, "left-padded"),
        is_padded=True,
    ),
    "clip-text": Family(
        "CLIP text",
        configured(
            tf.CLIPTextModel, 12, hidden_size=768, intermediate_size=3072, num_attention_heads=12
        ),
        text_inputs(256, 77),
    ),
    "gemma3": Family(
        "Gemma 3",
        configured(
            tf.Gemma3TextModel,
            12,
            hidden_size=1152,
            intermediate_size=6912,
            num_attention_heads=4,
            num_key_value_heads=1,
            sliding_window=512,
            **DECODER,
        ),
        text_inputs(4, 2048),
    ),
    "phi3": Family(
        "Phi-3", configured(tf.Phi3Model, 4, pad_token_id=0, **DECODER), text_inputs(2, 2048)
    ),
    "dinov2": Family(
        "DINOv2", configured(tf.Dinov2Model, 12, image_size=518), image_inputs(8, 518, 518)
    ),
    "siglip": Family("SigLIP", configured(tf.SiglipVisionModel, 12), image_inputs(64, 224)),
    "segformer": Family("SegFormer", _segformer, image_inputs(8, 512), is_traced=True),
    "depth": Family(
        "Depth Anything",
        _depth,
        image_inputs(8, 518),
        is_traced=True,
    ),
    "wav2vec2": Family(
        "wav2vec2",
        configured(tf.Wav2Vec2Model, 12),
        lambda scale: {"input_values": torch.randn(scale.batch(8), scale.size(160000, 32000))},
        is_traced=True,
    ),
    "unet": Family("Stable Diffusion UNet", _unet, _unet_feed, is_traced=True),
    "vae": Family(
        "VAE decoder",
        _VaeDecoder,
        lambda scale: {"z": torch.randn(2, 4, *[scale.size(64, 8)] * 2)},
        is_traced=True,
    ),
    "flux": Family("Flux", _Flux, _flux_feed),
    # No rule was written or tuned for the last three.
    "olmo2": Family(
        "OLMo 2",
        configured(
            tf.Olmo2Model,
            8,
            hidden_size=2048,
            intermediate_size=8192,
            num_attention_heads=16,
            eos_token_id=2,
            **DECODER,
        ),
        text_inputs(4, 1024),
    ),
    "mobilevit": Family(
        "MobileViT",
        lambda scale: tf.MobileViTModel(tf.MobileViTConfig()),
        image_inputs(64, 256, 256),
        is_traced=True,
    ),
    "dit": Family("DiT", _dit, _dit_feed, is_traced=True),
}
