"""What kind of thing each operator does, by its name as `queries.kind` spells it."""

from collections.abc import Iterable

from onnx_sdpa_fuse.graph.queries import MICROSOFT


def _microsoft(*names: str) -> Iterable[str]:
    return (f"{MICROSOFT}.{name}" for name in names)


RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)
CASTS = frozenset({"Cast", "CastLike"})
# These keep the elements in their order.
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
# These keep each element once.
REARRANGING = RESHAPES | {"Transpose", "Identity"}
# These keep a part of their first input.
CUTS = frozenset({"Split", "Slice", "Gather"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
# Each element of the result comes from one element of each input, after broadcasting.
BROADCASTING = COMPARISONS | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "And", "Or", "Xor", "Where")
}
# Each element of the result comes from the same element of the first input.
POINTWISE = CASTS | {
    *("Identity", "Neg", "Not", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf"),
    *("Floor", "Ceil", "IsNaN", "Clip", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Softplus", "Gelu"),
    *_microsoft("Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
}
REDUCTIONS = frozenset(
    f"Reduce{name}"
    for name in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
)
CONTRACTIONS = frozenset({"MatMul", "Gemm", "Einsum", *_microsoft("FusedMatMul")})
SOFTMAXES = frozenset({"Softmax", "LogSoftmax"})
# These normalise their first input from an axis on.
NORMS = frozenset({"LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"})
SKIP_NORMS = frozenset(_microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))

STANDARD_ATTENTION = "Attention"
MULTI_HEAD, GROUP_QUERY, PROJECTING_ATTENTION, ROTARY = _microsoft(
    "MultiHeadAttention", "GroupQueryAttention", "Attention", "RotaryEmbedding"
)
ATTENTIONS = frozenset({STANDARD_ATTENTION, MULTI_HEAD, GROUP_QUERY, PROJECTING_ATTENTION})
