"""Export transformers models with either torch exporter, with dynamic batch and lengths."""

import io
from typing import NamedTuple

import onnx
import onnx_ir as ir
import torch
import transformers


def build(model_type, *, head=transformers.AutoModel, dtype=torch.float32, **settings):
    """A model with seeded random weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = head.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        # Exporters drop biases of zero and merge equal tensors, which no trained model has.
        for each in model.parameters():
            if each.numel() and each.min() == each.max():
                each += torch.randn_like(each) * 0.02
    return model


class _Stateless(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        settings = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **settings)[0]


def _fill(cache, layer, key, value):
    cache.update(key[:, :, :0], value[:, :, :0], layer)
    cache.layers[layer].keys, cache.layers[layer].values = key, value


class _Cached(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            _fill(cache, layer, key, value)
        result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result[0], *(each for layer in cache.layers for each in (layer.keys, layer.values))


class _WhisperStep(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out

    def forward(self, inputs):
        ids, *past = inputs
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        for layer in range(len(past) // 4):
            tensors = iter(past[4 * layer : 4 * layer + 4])
            _fill(own, layer, next(tensors), next(tensors))
            _fill(cross, layer, next(tensors), next(tensors))
        cache = transformers.EncoderDecoderCache(own, cross)
        # The encoder's keys are in the cache, so its states are not read.
        states = self.decoder(ids, encoder_hidden_states=past[2][:, 0], past_key_values=cache)[0]
        return self.head(states), *(e for layer in own.layers for e in (layer.keys, layer.values))


class Export(NamedTuple):
    """A module that takes one list of tensors, and what an exporter must know about it."""

    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    axes: list[dict[int, str]]  # The dynamic ones of each input.
    outputs: list[str]

    def with_dynamo(self, opset=20):
        """An `ONNXProgram`, whose dimensions have the names that torch gives them."""
        program = torch.onnx.export(
            self.module.eval(),
            (list(self.inputs.values()),),
            input_names=list(self.inputs),
            output_names=self.outputs,
            dynamic_shapes=([dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in self.axes],),
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
        for node in program.model.graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
        program.model.graph.metadata_props.clear()
        return program

    def with_torchscript(self, opset=17):
        """An `onnx_ir.Model`. Tracing runs the model, which in float16 takes a CPU minutes."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.onnx.export(
            self.module.eval().to(device),
            ([each.to(device) for each in self.inputs.values()],),
            file := io.BytesIO(),
            input_names=list(self.inputs),
            output_names=self.outputs,
            dynamic_axes=dict(zip(self.inputs, self.axes, strict=True)),
            opset_version=opset,
            dynamo=False,
        )
        return ir.from_proto(onnx.load_from_string(file.getvalue()))


def for_text(model):
    ids = torch.ones(2, 9, dtype=torch.int64)
    inputs = {"input_ids": ids + 4, "attention_mask": ids.tril(7)}
    axes = [{0: "batch", 1: "length"}] * 2
    return Export(_Stateless(model, list(inputs)), inputs, axes, ["output"])


def for_fixed_size(model, name, shape):
    """For images and audio, where only the batch varies."""
    inputs = {name: torch.zeros(2, *shape, dtype=model.dtype)}
    return Export(_Stateless(model, [name]), inputs, [{0: "batch"}], ["output"])


def with_cache(model):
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
    return Export(_Cached(model), inputs, axes, ["logits", *(f"present.{part}" for part in parts)])


def whisper_step(model):
    """Whisper's later steps, with the inputs and outputs that optimum gives them."""
    config, inputs = model.config, {"input_ids": torch.ones(2, 3, dtype=torch.int64)}
    heads, axes, outputs = config.decoder_attention_heads, [{0: "batch", 1: "length"}], ["logits"]
    for layer in range(config.decoder_layers):
        for side, length in (("decoder", 5), ("encoder", 7)):
            for part in ("key", "value"):
                shape = (2, heads, length, config.d_model // heads)
                inputs[f"past_key_values.{layer}.{side}.{part}"] = torch.zeros(shape)
                axes.append({0: "batch", 2: side})
        outputs += [f"present.{layer}.decoder.{part}" for part in ("key", "value")]
    return Export(_WhisperStep(model), inputs, axes, outputs)
