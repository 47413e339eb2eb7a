"""Random convolutional networks in float16, with the norms and the images that strain them."""

import numpy as np
import onnx

from tests.passes.attention.generator import Graph
from tests.support import to_float16

STEPS = ["convolution"] * 3 + ["group_norm"] * 4 + ["residual", "batch_norm", "activation"]
STEPS += ["embedding", "concatenation"]
IMAGES = ["noise", "black", "grey", "colour", "faint"]


class Network(Graph):
    """Its numbers are few powers of two, so float16 computes the layers on flat images exactly."""

    def __init__(self, seed):
        self.seed(seed)
        self.channels = self.pick([8, 16, 24])
        self.image = x = self.input("image", ["B", self.channels, "H", "W"])
        for _ in range(self.pick([0, 1, 2])):
            x = getattr(self, self.pick([each for each in STEPS if "norm" not in each]))(x)
        x = getattr(self, self.pick([each for each in STEPS if "norm" in each]))(x)
        x = self.activation(x) if self.chance(0.5) else x
        self.outputs.append(self.convolution(x) if self.chance(0.5) else x)

    def numbers(self, *shape):
        return self.random.integers(-4, 5, shape) / 4

    def by_channel(self):
        """Different for each channel, or all alike."""
        return self.numbers(self.channels) * self.pick([0, 1, 1]) + self.pick([0, 0, 6.0])

    def convolution(self, x, inputs=None):
        side, inputs = self.pick([1, 3]), inputs or self.channels
        filters = self.numbers(self.pick([1, self.channels, self.channels]), inputs, side, side) / 4
        filters = np.broadcast_to(filters, (self.channels, inputs, side, side))
        if self.chance(0.2):  # It only copies channels.
            side, filters = 1, np.eye(self.channels, inputs)[..., None, None]
        return self.op("Conv", x, filters, self.by_channel(), pads=[side // 2] * 4)

    def residual(self, x):
        return self.either_order("Add", self.convolution(x), x)

    def embedding(self, x):
        return self.op("Add", x, self.input("image", ["B", self.channels, 1, 1]))

    def concatenation(self, x):
        return self.convolution(self.op("Concat", x, self.image, axis=1), 2 * self.channels)

    def activation(self, x):
        return self.op("Clip", x, 0.0, 6.0)

    def group_norm(self, x):
        groups = self.channels // self.pick([2, 4, 8])
        grouped = self.op("Reshape", x, [0, groups, -1])
        normed = self.op("InstanceNormalization", grouped, np.ones(groups), np.zeros(groups))
        normed = self.op("Reshape", normed, self.op("Shape", x))
        normed = self.op("Mul", normed, self.numbers(self.channels, 1, 1))
        normed = self.op("Add", normed, self.numbers(self.channels, 1, 1))
        return self.op("Mul", normed, self.op("Sigmoid", normed)) if self.chance(0.5) else normed

    def batch_norm(self, x):
        """Some channels always saturate, so that their variance is 0."""
        is_dead = self.random.random(self.channels) < self.pick([0, 0.3])
        lifted = self.op("Add", self.convolution(x), np.where(is_dead, 4096.0, 0)[:, None, None])
        mean, variance = np.where(is_dead, 6.0, 1), np.where(is_dead, 0.0, 2)
        gain, shift = self.numbers(2, self.channels) + 0.2
        return self.op("BatchNormalization", self.activation(lifted), gain, shift, mean, variance)

    def model(self):
        model = super().model()
        model.graph.output[0].type.tensor_type.shape.dim.extend(
            [onnx.TensorShapeProto.Dimension()] * 4
        )
        return to_float16(model)

    def feed(self, style):
        sizes = {"B": self.pick([1, 2]), "H": self.pick([8, 32]), "W": self.pick([5, 32])}
        feed = {}
        for name, (_, dims) in self.inputs.items():
            shape = tuple(sizes.get(dim, dim) for dim in dims)
            content = {
                "noise": self.numbers(*shape),
                "black": 0,
                "grey": self.pick([1, 5, -20]),
                "colour": self.numbers(*shape[:2], 1, 1),
                "faint": 8 + self.numbers(*shape) / 8 * (self.image == name),
            }[style]
            feed[name] = np.broadcast_to(content, shape).astype(np.float16)
        return feed
