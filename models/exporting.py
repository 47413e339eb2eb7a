"""Export transformers models with torch.onnx, with dynamic batch and lengths."""

import torch
import transformers


def build(model_type, *, head=transformers.AutoModel, dtype=torch.float32, **settings):
    """A model with seeded random weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return head.from_config(config, dtype=dtype).eval()


class _Stateless(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        settings = {"use_cache": False} if hasattr(self.model.config, "use_cache") else {}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **settings)[0]


class _Cached(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key[:, :, :0], value[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = key, value
        result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result[0], *(each for layer in cache.layers for each in (layer.keys, layer.values))


def _export(module, inputs, axes, outputs, opset):
    program = torch.onnx.export(
        module.eval(),
        (list(inputs.values()),),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=([dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes],),
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
    for value, names in zip(program.model.graph.inputs, axes, strict=True):
        value.shape = type(value.shape)([names.get(at, dim) for at, dim in enumerate(value.shape)])
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
    program.model.graph.metadata_props.clear()
    return program


def export_text(model, opset=20):
    ids = torch.ones(2, 9, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": ids.clone()}
    return _export(
        _Stateless(model, list(inputs)), inputs, [{0: "batch", 1: "length"}] * 2, ["output"], opset
    )


def export_fixed_size(model, name, shape, opset=20):
    """For images and audio, where only the batch varies."""
    inputs = {name: torch.zeros(2, *shape, dtype=model.dtype)}
    return _export(_Stateless(model, [name]), inputs, [{0: "batch"}], ["output"], opset)


def export_with_cache(model, opset=20):
    config, ids = model.config, torch.ones(2, 3, dtype=torch.int64)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": ids.clone(),
    }
    inputs |= {
        f"past_key_values.{part}": torch.zeros(2, heads, 5, size, dtype=model.dtype)
        for part in parts
    }
    axes = [{0: "batch", 1: name} for name in ("length", "total", "length")]
    axes += [{0: "batch", 2: "past"}] * len(parts)
    return _export(
        _Cached(model), inputs, axes, ["logits", *(f"present.{part}" for part in parts)], opset
    )
