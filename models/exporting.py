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
    make_weights_distinct(model)
    return model


@torch.no_grad()
def make_weights_distinct(model):
    """Exporters drop biases of zero and merge equal tensors, which no trained model has."""
    for each in model.parameters():
        if each.numel() and each.min() == each.max():
            each += torch.randn_like(each) * 0.02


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


def _states(cache):
    """Each tensor of a hybrid's cache, by its layer and role."""
    states = {}
    for at, layer in enumerate(cache.layers):
        if hasattr(layer, "keys"):
            states |= {(at, "key"): layer.keys, (at, "value"): layer.values}
        else:
            states[at, "conv_state"] = layer.conv_states[0]
            states[at, "recurrent_state"] = layer.recurrent_states[0]
    return {slot: tensor for slot, tensor in states.items() if tensor is not None}


class _Hybrid(torch.nn.Module):
    def __init__(self, model, slots):
        super().__init__()
        self.model, self.slots = model, slots

    def forward(self, inputs):
        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache(config=self.model.config)
        given = dict(zip(self.slots, past, strict=True))
        for (at, role), tensor in given.items():
            if role == "key":
                _fill(cache, at, tensor, given[at, "value"])
            elif role != "value":
                layer = cache.layers[at]
                layer.lazy_initialization(**{f"{role}s": tensor})
                getattr(layer, f"{role}s")[0] = tensor.clone()  # The model writes in place.
                layer.has_previous_state[0] = True
        result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result[0], *_states(cache).values()


def _two_caches(past):
    """An encoder-decoder's cache, from each layer's own key and value and then the encoder's."""
    own, cross = transformers.DynamicCache(), transformers.DynamicCache()
    for layer in range(len(past) // 4):
        tensors = iter(past[4 * layer : 4 * layer + 4])
        _fill(own, layer, next(tensors), next(tensors))
        _fill(cross, layer, next(tensors), next(tensors))
    return own, transformers.EncoderDecoderCache(own, cross)


class _T5Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        ids, mask, *past = inputs
        own, cache = _two_caches(past)
        # The encoder's keys are in the cache, so only the shape of its states is read.
        states = past[2].transpose(1, 2).flatten(2)
        logits = self.model(
            None, mask, decoder_input_ids=ids, encoder_outputs=(states,), past_key_values=cache
        )[0]
        return logits, *(e for layer in own.layers for e in (layer.keys, layer.values))


class _WhisperStep(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out

    def forward(self, inputs):
        ids, *past = inputs
        own, cache = _two_caches(past)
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


def with_states(model):
    """As `with_cache`, for a decoder whose layers may also hold states of a fixed size."""
    ids, cache = torch.ones(2, 3, dtype=torch.int64), transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model(torch.ones(2, 5, dtype=torch.int64), past_key_values=cache)
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": ids.clone(),
    }
    axes, outputs = [{0: "batch", 1: name} for name in ("length", "total", "length")], ["logits"]
    for (at, role), tensor in (states := _states(cache)).items():
        inputs[f"past_key_values.{at}.{role}"] = tensor.clone()
        axes.append({0: "batch", 2: "past"} if role in ("key", "value") else {0: "batch"})
        outputs.append(f"present.{at}.{role}")
    return Export(_Hybrid(model, list(states)), inputs, axes, outputs)


def _later_step(module, inputs, axes, layers, heads, size):
    """An encoder-decoder's later steps, with the inputs and outputs that optimum gives them."""
    outputs = ["logits"]
    for layer in range(layers):
        for side, length in (("decoder", 5), ("encoder", 7)):
            for part in ("key", "value"):
                name = f"past_key_values.{layer}.{side}.{part}"
                inputs[name] = torch.zeros(2, heads, length, size)
                axes.append({0: "batch", 2: side})
        outputs += [f"present.{layer}.decoder.{part}" for part in ("key", "value")]
    return Export(module, inputs, axes, outputs)


def whisper_step(model):
    config, inputs = model.config, {"input_ids": torch.ones(2, 3, dtype=torch.int64)}
    heads = config.decoder_attention_heads
    sizes = config.decoder_layers, heads, config.d_model // heads
    return _later_step(_WhisperStep(model), inputs, [{0: "batch", 1: "length"}], *sizes)


def t5_step(model):
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "encoder_attention_mask": torch.ones(2, 7, dtype=torch.int64),
    }
    config, axes = model.config, [{0: "batch", 1: "length"}, {0: "batch", 1: "encoder"}]
    sizes = config.num_decoder_layers, config.num_heads, config.d_kv
    return _later_step(_T5Step(model), inputs, axes, *sizes)
