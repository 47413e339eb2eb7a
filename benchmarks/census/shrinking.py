"""Make a transformers configuration small, and keep its proportions.

Heads keep their size, and all widths shrink with the number of heads. So activations and scores
shrink alike, and each kind of node keeps its share of a layer's bytes.
"""

_LAYERS, _HEADS, _VOCABULARY, _EXPERTS = 2, 2, 1024, 8
_LAYER_COUNTS = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
    "encoder_num_hidden_layers",
    "decoder_num_hidden_layers",
]
_HEAD_COUNTS = [
    "num_attention_heads",
    "num_heads",
    "n_head",
    "n_heads",
    "encoder_attention_heads",
    "decoder_attention_heads",
]
_MODEL_WIDTHS = ["hidden_size", "d_model", "n_embd", "dim"]
_OTHER_WIDTHS = [
    "intermediate_size",
    "moe_intermediate_size",
    "d_ff",
    "d_inner",
    "n_inner",
    "ffn_dim",
    "hidden_dim",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "ffn_hidden_size",
    "mlp_dim",
    "word_embed_proj_dim",
    "embedding_size",
    "pooler_hidden_size",
    "output_hidden_size",
]
_EXPERT_COUNTS = ["num_experts", "num_local_experts", "n_routed_experts"]
# These follow from the number of layers, and the configuration computes them again.
_DERIVED = ["stage_names", "out_features", "attention_layers", "per_layer_config"]
_NARROW_ENOUGH = 288


def shrunk(published, settings):
    """Return a configuration's dictionary at a small size. `settings` have the last word."""
    small = {key: value for key, value in published.items() if key not in _DERIVED}
    small |= _fewer_layers(small) | _narrower(small) | _smaller_tables(small)
    if "depths" in settings and len(settings["depths"]) != len(published["depths"]):
        small.pop("out_indices", None)
    for key, value in small.items():
        if key.endswith("_config") and isinstance(value, dict):
            given = settings.get(key, {})
            small[key] = given if "model_type" in given else shrunk(value, given)
        elif key in settings:
            small[key] = settings[key]
    return settings | small


def _numbers(config, keys):
    return {key: config[key] for key in keys if type(config.get(key)) is int}


def _fewer_layers(config):
    counts = _numbers(config, _LAYER_COUNTS)
    changes = {key: min(count, _LAYERS) for key, count in counts.items()}
    if config.get("depths"):
        changes["depths"] = [1] * len(config["depths"])
        return {key: value for key, value in changes.items() if key not in counts}
    for key, kinds in config.items():
        if key.endswith("layer_types") and kinds:
            changes[key] = (list(dict.fromkeys(kinds)) * _LAYERS)[:_LAYERS]
    if counts and config.get("out_indices"):
        changes["out_indices"] = [_LAYERS]
    return changes


def _narrower(config):
    heads, widths = _numbers(config, _HEAD_COUNTS), _numbers(config, _MODEL_WIDTHS)
    if not heads or not widths or max(widths.values()) <= _NARROW_ENOUGH:
        return {}
    before = max(heads.values())
    after = min(before, _HEADS)
    changes = dict.fromkeys(heads, after)
    if shared := config.get("num_key_value_heads"):
        changes["num_key_value_heads"] = after if shared == before else 1
    changes |= {key: width * after // before for key, width in widths.items()}
    for key, width in _numbers(config, _OTHER_WIDTHS).items():
        changes[key] = max(width * after // before // 8, 1) * 8
    return changes


def _smaller_tables(config):
    vocabularies = _numbers(config, ["vocab_size", "decoder_vocab_size"])
    changes = {key: min(size, _VOCABULARY) for key, size in vocabularies.items()}
    tokens = _numbers(config, [key for key in config if key.endswith("_token_id")])
    changes |= {key: 3 for key, token in tokens.items() if token >= _VOCABULARY}
    changes |= dict.fromkeys(_numbers(config, _EXPERT_COUNTS), _EXPERTS)
    return changes | dict.fromkeys(_numbers(config, ["num_experts_per_tok"]), 2)
