"""The operators that have a float16 kernel on CUDA, and that the CPU provider runs in float16."""

from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import MICROSOFT

FLOAT16_KERNELS = (
    traits.COPYING
    | traits.COMPARISONS
    | traits.CONTRACTIONS
    | traits.SOFTMAXES
    | traits.NORMS
    | traits.SKIP_NORMS
    | traits.ATTENTIONS
    | {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Where", "Neg", "Abs", "Sqrt"}
    | {"Reciprocal", "Erf", "IsNaN", "Clip", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Tanh"}
    | {"Sigmoid", "HardSigmoid", "Softplus", "Gelu", "ReduceMax", "ReduceMin", "Dropout", "Trilu"}
    | {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
    | {"BatchNormalization", "InstanceNormalization", "Pad", "Resize", "DepthToSpace"}
    | {"SpaceToDepth", "ScatterND", "ScatterElements", "TensorScatter", "RotaryEmbedding"}
    | {f"{MICROSOFT}.{name}" for name in ("Gelu", "FastGelu", "BiasGelu", "QuickGelu")}
    | {traits.ROTARY, traits.PACKED_MULTI_HEAD, f"{MICROSOFT}.MatMulNBits"}
)
