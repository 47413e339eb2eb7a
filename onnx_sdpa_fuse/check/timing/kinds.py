"""The kind of work that an operator does, in words for a profile."""

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.queries import MICROSOFT
from onnx_sdpa_fuse.operators.records import UNKNOWN, Family

PRODUCTS, CONVOLUTIONS, ATTENTION = "products", "convolutions", "attention"
# These compute. The time of every other kind is that of reading and writing its tensors.
COMPUTING = (PRODUCTS, CONVOLUTIONS, ATTENTION)
RESHAPES = "reshapes"

_OF_FAMILY = {
    Family.CONTRACTION: PRODUCTS,
    Family.QUANTISED_PRODUCT: PRODUCTS,
    Family.CONVOLUTION: CONVOLUTIONS,
    Family.ATTENTION: ATTENTION,
    Family.IDENTITY: RESHAPES,
    Family.RESHAPE: RESHAPES,
    Family.TRANSPOSE: "transposes",
    Family.CUT: "copies",
    Family.COPY: "copies",
    Family.CAST: "casts",
    Family.POINTWISE: "activations",
    Family.BROADCASTING: "arithmetic",
    Family.COMPARISON: "arithmetic",
    Family.REDUCTION: "reductions",
    Family.SOFTMAX: "reductions",
    Family.NORM: "norms",
    Family.SKIP_NORM: "norms",
    Family.ROTARY: "rotary embeddings",
}
# Where the family says too little, and for the nodes that onnxruntime makes as it loads a model.
_NAMES = {
    PRODUCTS: "MoE QMoE FusedGemm",
    CONVOLUTIONS: "CausalConvWithState FusedConv QLinearConv",
    ATTENTION: "PackedMultiHeadAttention PagedAttention GatedDeltaNet",
    "transposes": "DepthToSpace SpaceToDepth ReorderInput ReorderOutput",
    "copies": "Pad Trilu ConstantOfShape ScatterElements ScatterND TensorScatter",
    "lookups": "Gather GatherElements GatherND GatherBlockQuantized",
    "casts": "QuantizeLinear DequantizeLinear DynamicQuantizeLinear",
    "activations": "BiasSplitGelu SwiGLU",
    "arithmetic": "BiasAdd Neg Not Abs Sqrt Reciprocal IsNaN",
    "reductions": "CumSum ArgMax ArgMin TopK",
    "norms": "BatchNormalization InstanceNormalization GroupNormalization GroupNorm SkipGroupNorm"
    " GatedRMSNorm EmbedLayerNormalization",
    "resampling": "Resize GridSample RoiAlign MaxPool AveragePool GlobalAveragePool GlobalMaxPool",
    "transfers": "MemcpyFromHost MemcpyToHost",
}
_OF_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def kind_of_work(op_type: str) -> str:
    """Return the kind of an operator, given without its domain as in onnxruntime's profiles."""
    if op_type in _OF_NAME:
        return _OF_NAME[op_type]
    record = operators.record(op_type)
    if record is UNKNOWN:
        record = operators.record(f"{MICROSOFT}.{op_type}")
    return _OF_FAMILY.get(record.family, "other")
