"""One record for each operator that this tool reads or emits.

Names are those of the standard domain, or start with "com.microsoft.". Operators that agree in
every field share an entry.
"""

from typing import Any

import onnx_ir as ir

from onnx_sdpa_fuse.operators.records import Axes, Family, Operator, Release

OPERATORS: dict[str, Operator] = {}


def _add(
    names: str, family: Family, inputs: str = "data", outputs: str = "data...", **fields: Any
) -> None:
    """Enter a record under each of `names`, where "ms." stands for the domain com.microsoft."""
    record = Operator(family, tuple(inputs.split()), tuple(outputs.split()), **fields)
    for name in names.replace("ms.", "com.microsoft.").split():
        assert name not in OPERATORS, f"{name} has two records"
        OPERATORS[name] = record


_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64
_LASTING: dict[str, Any] = {"has_lasting_kernel": True}
_ON_SIZES: dict[str, Any] = {"computes_sizes": True}
_WIDE: dict[str, Any] = {"needs_float32": True}
_BASIC = _LASTING | _ON_SIZES
# These were measured and tested on this release only.
_FOR_FAST: dict[str, Any] = _LASTING | {"first_release": Release(1, 32)}

# Layout and copies.
_add("Identity", Family.IDENTITY, axes=Axes.ALL, **_BASIC)
_add("Cast", Family.CAST, axes=Axes.ALL, **_BASIC)
_add("CastLike", Family.CAST, "data type", axes=Axes.ALL, **_ON_SIZES)
_add("Reshape Flatten Squeeze Unsqueeze", Family.RESHAPE, "data size", **_BASIC)
_add("Transpose", Family.TRANSPOSE, axes=Axes.PERMUTED, **_BASIC)
_add("Split", Family.CUT, "data size", axes=Axes.ALL_BUT_AXIS, **_BASIC)
_add("Slice", Family.CUT, "data size...", axes=Axes.NOT_SLICED, may_keep_nothing=True, **_BASIC)
_add("Gather", Family.CUT, "data indices", axes=Axes.GATHERED, **_BASIC)
_add("Concat", Family.COPY, "data...", axes=Axes.ALL_BUT_AXIS, **_BASIC)
_add("Expand", Family.COPY, "data size", axes=Axes.ALL, **_LASTING)
_add("Tile", Family.COPY, "data size", axes=Axes.NOT_TILED)
_add("GatherElements", Family.COPY, "data indices", axes=Axes.ALL_BUT_AXIS)
_add("GatherND", Family.COPY, "data indices", axes=Axes.GATHERED_ND)
_add("ScatterElements", Family.OTHER, "data indices updates", axes=Axes.ALL_BUT_AXIS)
_add("ScatterND", Family.OTHER, "data indices updates")
_add("TensorScatter", Family.OTHER, "data updates indices", first_release=Release(1, 25))
_add("Pad", Family.OTHER, "data size setting size", axes=Axes.NOT_PADDED)
_add("Trilu", Family.OTHER, "data size")
_add("DepthToSpace SpaceToDepth", Family.OTHER)
_add("Dropout", Family.OTHER, "data size...", axes=Axes.ALL)

# Sizes, constants and places.
_add("Constant", Family.OTHER, "", **_WIDE)
_add("Shape", Family.OTHER, "shape", result_type=_INT64, **_LASTING)
_add("Size", Family.OTHER, "shape", result_type=_INT64)
_add("ConstantOfShape", Family.OTHER, "size", **_WIDE)
_add("Range", Family.OTHER, "size...", may_keep_nothing=True, **_WIDE)
_add("OneHot", Family.OTHER, "coordinates...", axes=Axes.BESIDE_NEW_AXIS, **_WIDE)
_add("EyeLike", Family.OTHER, **_WIDE)
_add(
    "NonZero",
    Family.OTHER,
    "coordinates",
    result_type=_INT64,
    may_keep_nothing=True,
    waits_for_data=True,
    **_WIDE,
)
_add(
    "Compress NonMaxSuppression",
    Family.OTHER,
    "data...",
    may_keep_nothing=True,
    waits_for_data=True,
    **_WIDE,
)
_add("Unique", Family.OTHER, waits_for_data=True, **_WIDE)

# Elementwise arithmetic.
_add("Add Sub Mul Div", Family.BROADCASTING, "data...", axes=Axes.BROADCAST, **_BASIC)
_add("Pow Min Max And Or", Family.BROADCASTING, "data...", axes=Axes.BROADCAST, **_ON_SIZES)
_add("Mod", Family.BROADCASTING, "data...", axes=Axes.BROADCAST, **_ON_SIZES, **_WIDE)
_add("Sum Xor PRelu", Family.BROADCASTING, "data...", axes=Axes.BROADCAST)
_add("Where", Family.BROADCASTING, "condition data...", axes=Axes.BROADCAST, **_ON_SIZES)
_add(
    "Equal Less LessOrEqual Greater GreaterOrEqual",
    Family.COMPARISON,
    "data...",
    axes=Axes.BROADCAST,
    result_type=_BOOL,
    **_ON_SIZES,
)
_add("Neg Not Sqrt", Family.POINTWISE, axes=Axes.ALL, **_ON_SIZES)
_add("Floor Ceil", Family.POINTWISE, "coordinates", axes=Axes.ALL, **_ON_SIZES, **_WIDE)
_add("Round", Family.POINTWISE, "coordinates", axes=Axes.ALL, **_WIDE)
_add("Abs Reciprocal Erf Relu LeakyRelu Sigmoid Tanh", Family.POINTWISE, axes=Axes.ALL)
_add("Elu Selu HardSigmoid Softplus Gelu ms.Gelu ms.QuickGelu", Family.POINTWISE, axes=Axes.ALL)
_add("Softsign HardSwish Mish Swish", Family.POINTWISE, axes=Axes.ALL)
_add("Exp Log Sin Cos Sign ThresholdedRelu", Family.POINTWISE, axes=Axes.ALL, **_WIDE)
_add("IsNaN", Family.POINTWISE, axes=Axes.ALL, result_type=_BOOL)
_add("IsInf", Family.POINTWISE, axes=Axes.ALL, result_type=_BOOL, **_WIDE)
_add("Clip", Family.POINTWISE, "data setting...", axes=Axes.ALL)
_add("ms.FastGelu ms.BiasGelu", Family.POINTWISE, "data bias", axes=Axes.BROADCAST)
_add("ms.BiasAdd", Family.OTHER, "data bias data", axes=Axes.BROADCAST, **_FOR_FAST)
_add("ms.BiasSplitGelu", Family.OTHER, "data bias", axes=Axes.ALL_BUT_LAST, **_FOR_FAST)
_add(
    "ms.MoE",
    Family.OTHER,
    "data data weights bias weights bias",
    axes=Axes.ALL_BUT_LAST,
    first_release=Release(1, 32),
)
_add(
    "ms.QMoE",
    Family.OTHER,
    "data data weights scales bias weights scales bias weights scales bias"
    " zero_points zero_points zero_points data",
    axes=Axes.ALL_BUT_LAST,
    first_release=Release(1, 32),
)
_add(
    "ms.MoEGroupRouter",
    Family.OTHER,
    "data float32_bias",
    axes=Axes.ALL_BUT_LAST,
    first_release=Release(1, 32),
)
_add("ms.SwiGLU", Family.OTHER, "data data", axes=Axes.ALL_BUT_LAST, **_FOR_FAST)

# Sums and choices along an axis.
_add("ReduceMax ReduceMin", Family.REDUCTION, "data size", axes=Axes.NOT_REDUCED)
_add("ReduceProd", Family.REDUCTION, "data size", axes=Axes.NOT_REDUCED, **_ON_SIZES, **_WIDE)
_add(
    "ReduceSum ReduceMean ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp",
    Family.REDUCTION,
    "data size",
    axes=Axes.NOT_REDUCED,
    **_WIDE,
)
_add("CumSum", Family.OTHER, "data size", **_WIDE)
_add("ArgMax ArgMin", Family.OTHER, "data", "choice", axes=Axes.NOT_REDUCED, **_WIDE)
_add(
    "TopK",
    Family.OTHER,
    "data size",
    "data choice",
    axes=Axes.ALL_BUT_AXIS,
    default_axis=-1,
    may_keep_nothing=True,
    **_WIDE,
)
_add("Softmax LogSoftmax", Family.SOFTMAX, axes=Axes.ALL_BUT_AXIS, default_axis=-1)

# Products and convolutions.
_add("MatMul Gemm", Family.CONTRACTION, "data weights bias", axes=Axes.MATRIX_PRODUCT, **_LASTING)
_add("ms.FusedMatMul", Family.CONTRACTION, "data weights", axes=Axes.MATRIX_PRODUCT)
_add("Einsum", Family.CONTRACTION, "data weights...")
_add(
    "ms.MatMulNBits",
    Family.QUANTISED_PRODUCT,
    "data weights scales zero_points groups bias",
    axes=Axes.ALL_BUT_LAST,
)
_add(
    "MatMulInteger",
    Family.QUANTISED_PRODUCT,
    "data weights data_zero_point zero_points",
    axes=Axes.MATRIX_PRODUCT,
    result_type=ir.DataType.INT32,
    **_WIDE,
)
_add(
    "ms.DynamicQuantizeMatMul",
    Family.QUANTISED_PRODUCT,
    "data weights scales zero_points bias",
    axes=Axes.MATRIX_PRODUCT,
    **_WIDE,
)
_add(
    "ms.MatMulIntegerToFloat",
    Family.QUANTISED_PRODUCT,
    "data weights data_scale scales data_zero_point zero_points bias",
    axes=Axes.MATRIX_PRODUCT,
    **_WIDE,
)
_add(
    "QLinearMatMul",
    Family.QUANTISED_PRODUCT,
    "data data_scale data_zero_point weights scales zero_points setting...",
    **_WIDE,
)
_add("Conv ConvTranspose", Family.CONVOLUTION, "data weights bias")
_add("ms.NhwcConv", Family.CONVOLUTION, "data weights bias", **_FOR_FAST)
_add("ConvInteger", Family.CONVOLUTION, "data weights data_zero_point zero_points", **_WIDE)

# Quantisation.
_add("ms.GatherBlockQuantized", Family.OTHER, "data indices scales zero_points", axes=Axes.GATHERED)
_add(
    "QuantizeLinear DequantizeLinear",
    Family.OTHER,
    "data scales zero_points",
    axes=Axes.QUANTISED,
    **_WIDE,
)
# Its scale is taken over the whole tensor. Only where tokens are dropped does that move it, which
# the promise allows, so every axis counts as kept.
_add("DynamicQuantizeLinear", Family.OTHER, "data", "data tensor_scale...", axes=Axes.ALL, **_WIDE)

# Norms.
_NORM: dict[str, Any] = {"axes": Axes.BEFORE_AXIS, "default_axis": -1, **_LASTING}
_add("LayerNormalization", Family.NORM, "data gain bias", "data statistic...", **_NORM)
_add("SimplifiedLayerNormalization", Family.NORM, "data gain", "data statistic", **_NORM)
_add("RMSNormalization", Family.NORM, "data gain", first_release=Release(1, 23), **_NORM)
_add(
    "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization",
    Family.SKIP_NORM,
    "data data gain bias...",
    "data statistic statistic data",
    axes=Axes.ALL_BUT_LAST,
    first_release=Release(1, 27),  # Before, CUDA sums in 16 bits, which overflow.
    **_LASTING,
)
_add(
    "ms.EmbedLayerNormalization",
    Family.OTHER,
    "indices indices weights weights weights gain bias padding indices",
    "data lengths data",
)
_add("ms.GatedRMSNorm", Family.OTHER, "data gain data", axes=Axes.ALL_BUT_LAST, **_FOR_FAST)
_add("BatchNormalization", Family.OTHER, "data gain bias setting...")
_add("InstanceNormalization", Family.OTHER, "data gain bias")
_add("GroupNormalization", Family.OTHER, "data gain bias", **_WIDE)
_add(
    "ms.GroupNorm ms.SkipGroupNorm",
    Family.OTHER,
    "data float32_gain float32_bias data bias",
    **_FOR_FAST,
)

# Images.
_add("MaxPool AveragePool GlobalAveragePool GlobalMaxPool", Family.OTHER)
_add("MaxRoiPool GlobalLpPool", Family.OTHER, **_WIDE)
_add("RoiAlign", Family.OTHER, "data coordinates indices", **_WIDE)
_add("GridSample", Family.OTHER, "data coordinates", **_WIDE)
_add("Resize", Family.OTHER, "data size...")

# Attention.
_add("RotaryEmbedding", Family.ROTARY, "data cos sin positions", axes=Axes.BY_POSITION)
_add(
    "ms.RotaryEmbedding", Family.ROTARY, "data positions cos sin", axes=Axes.BY_POSITION, **_LASTING
)
_add(
    "ms.MRotaryEmbedding",
    Family.ROTARY,
    "data positions cos sin",
    first_release=Release(1, 29),
    **_LASTING,
)
_WITH_PRESENTS = "data present_key present_value"
_add(
    "Attention",
    Family.ATTENTION,
    "query key value attention_bias past_key past_value lengths",
    _WITH_PRESENTS,
    first_release=Release(1, 28),
    **_LASTING,
)
_add(
    "ms.MultiHeadAttention",
    Family.ATTENTION,
    "query key value projection_bias padding attention_bias past_key past_value",
    _WITH_PRESENTS,
    **_LASTING,
)
_add(
    "ms.GroupQueryAttention",
    Family.ATTENTION,
    "query key value past_key past_value lengths size cos sin positions attention_bias sinks"
    " key_scale value_scale query_gain key_gain query_lengths",
    _WITH_PRESENTS,
    first_release=Release(1, 23),
    **_LASTING,
)
_add(
    "ms.Attention",
    Family.ATTENTION,
    "query weights projection_bias padding past_key attention_bias",
    "data present_key",
    first_release=Release(1, 23),
    **_LASTING,
)
_add(
    "ms.PackedMultiHeadAttention",
    Family.OTHER,
    "query key value projection_bias offsets starts attention_bias",
    first_release=Release(1, 28),
)
_add(
    "ms.PagedAttention",
    Family.OTHER,
    "query key value key_pages value_pages starts lengths indices cos sin slots sinks query_gain"
    " key_gain key_scale value_scale size",
    first_release=Release(1, 32),
)

# Layers with a state.
_add(
    "ms.CausalConvWithState",
    Family.RECURRENCE,
    "data weights bias past_state",
    "data present_state",
    **_FOR_FAST,
)
_add(
    "ms.GatedDeltaNet",
    Family.RECURRENCE,
    "query key value starts decay beta past_state float32_gain float32_bias",
    "data present_state",
    float32_roles=("past_state", "present_state"),
    **_FOR_FAST,
)

# The rest.
_add(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial",
    Family.RANDOM,
    **_WIDE,
)
_add("If", Family.CONTROL_FLOW, "size")
_add("Loop", Family.CONTROL_FLOW, "data...", may_keep_nothing=True)
_add("Scan SequenceMap", Family.CONTROL_FLOW, "data...")
_add(
    "Hardmax SequenceAt SequenceEmpty SplitToSequence SequenceInsert ConcatFromSequence",
    Family.OTHER,
    **_WIDE,
)
