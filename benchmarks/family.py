"""What a model family of the benchmarks is made of."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import measure

DECODER = {"vocab_size": 8192, "use_cache": False}


class Scale(NamedTuple):
    """On a CPU, the models have few layers and the inputs are small."""

    is_small: bool

    def layers(self, count):
        return min(count, 2) if self.is_small else count

    def batch(self, count):
        return min(count, 2) if self.is_small else count

    def size(self, full, small):
        return small if self.is_small else full


class Family(NamedTuple):
    title: str
    build: Callable  # From a `Scale` to a torch module.
    feed: Callable  # From a `Scale` to its inputs by name.
    is_traced: bool = False  # By the TorchScript exporter at opset 17; else by dynamo at 20.
    is_padded: bool = False


def text_inputs(batch, length, padding="unpadded"):
    def feed(scale):
        arrays = measure.text_feed(
            scale.batch(batch), scale.size(length, min(length, 256)), padding
        )
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    return feed


def image_inputs(batch, side, small=224):
    def feed(scale):
        pixels = scale.size(side, small)
        return {"pixel_values": torch.randn(scale.batch(batch), 3, pixels, pixels)}

    return feed


def configured(kind, layers, **settings):
    def build(scale):
        return kind(kind.config_class(num_hidden_layers=scale.layers(layers), **settings))

    return build
