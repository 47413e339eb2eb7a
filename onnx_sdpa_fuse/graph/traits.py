"""What kind of thing each operator does, by its name as `queries.kind` spells it."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_sdpa_fuse.graph.queries import MICROSOFT, kind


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
# These only copy elements, of their first input or of all.
COPYING = REARRANGING | CUTS | {"Expand", "Tile", "Concat", "GatherElements", "GatherND"}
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
SIZE_ARITHMETIC = (
    RESHAPES
    | CASTS
    | COMPARISONS
    | {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Min", "Max", "Floor", "Ceil", "Sqrt", "Pow"}
    | {"Concat", "Gather", "Slice", "Split", "Identity", "Transpose", "Where", "Not", "And", "Or"}
    | {"ReduceProd"}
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
(PACKED_MULTI_HEAD,) = _microsoft("PackedMultiHeadAttention")
ATTENTIONS = frozenset({STANDARD_ATTENTION, MULTI_HEAD, GROUP_QUERY, PROJECTING_ATTENTION})
BIAS_INPUTS = {STANDARD_ATTENTION: 3, MULTI_HEAD: 5, GROUP_QUERY: 10, PROJECTING_ATTENTION: 5}
# The inputs of a rotary embedding that hold its cosines and sines.
ROTARY_TABLES = {ROTARY: (2, 3), "RotaryEmbedding": (1, 2)}


# The inputs that CUDA kernels read on the host.
_HOST_INPUTS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(
        {"Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "Slice", "Pad", "Resize"}
        | {"Trilu", "CumSum", "TopK", "Dropout", *REDUCTIONS},
        slice(1, None),
    ),
    "If": slice(1),
    GROUP_QUERY: slice(6, 7),
}


def reads_on_host(node: ir.Node, index: int) -> bool:
    return index in range(len(node.inputs))[_HOST_INPUTS.get(kind(node), slice(0))]
