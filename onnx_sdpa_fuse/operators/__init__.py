"""What is known about each operator. `table.py` has one record for each; no graph is read here.

The groups below are views of that table, for the questions that several parts ask.
"""

from onnx_sdpa_fuse.operators.records import UNKNOWN, Family, Operator
from onnx_sdpa_fuse.operators.table import OPERATORS

STANDARD_ATTENTION = "Attention"
MULTI_HEAD = "com.microsoft.MultiHeadAttention"
GROUP_QUERY = "com.microsoft.GroupQueryAttention"
PROJECTING_ATTENTION = "com.microsoft.Attention"
PACKED_MULTI_HEAD = "com.microsoft.PackedMultiHeadAttention"
PAGED_ATTENTION = "com.microsoft.PagedAttention"
NHWC_CONV = "com.microsoft.NhwcConv"
GROUP_NORM = "com.microsoft.GroupNorm"
SKIP_GROUP_NORM = "com.microsoft.SkipGroupNorm"
BIAS_ADD = "com.microsoft.BiasAdd"
BIAS_SPLIT_GELU = "com.microsoft.BiasSplitGelu"
MOE = "com.microsoft.MoE"
QUANTISED_MOE = "com.microsoft.QMoE"
GROUP_ROUTER = "com.microsoft.MoEGroupRouter"
DELTA_NET = "com.microsoft.GatedDeltaNet"
CAUSAL_CONV = "com.microsoft.CausalConvWithState"
GATED_RMS_NORM = "com.microsoft.GatedRMSNorm"
SWIGLU = "com.microsoft.SwiGLU"
# The attributes of GroupQueryAttention for its norms of query and key.
HEAD_NORM_EPSILONS = ("q_norm_epsilon", "k_norm_epsilon")
ROTARY = "com.microsoft.RotaryEmbedding"
THREE_AXIS_ROTARY = "com.microsoft.MRotaryEmbedding"
GELU, BIAS_GELU = "com.microsoft.Gelu", "com.microsoft.BiasGelu"
FAST_GELU, QUICK_GELU = "com.microsoft.FastGelu", "com.microsoft.QuickGelu"
GELUS = frozenset({"Gelu", GELU, FAST_GELU})
QUANTISED_MATMUL = "com.microsoft.MatMulNBits"
QUANTISED_GATHER = "com.microsoft.GatherBlockQuantized"


def record(name: str) -> Operator:
    """Return the record of an operator, or `UNKNOWN` if it has none."""
    return OPERATORS.get(name, UNKNOWN)


def _group(*families: Family) -> frozenset[str]:
    return frozenset(name for name, each in OPERATORS.items() if each.family in families)


CASTS = _group(Family.CAST)
RESHAPES = _group(Family.RESHAPE)
CUTS = _group(Family.CUT)
COMPARISONS = _group(Family.COMPARISON)
REDUCTIONS = _group(Family.REDUCTION)
CONTRACTIONS = _group(Family.CONTRACTION)
CONVOLUTIONS = _group(Family.CONVOLUTION)
SOFTMAXES = _group(Family.SOFTMAX)
NORMS = _group(Family.NORM)
RMS_NORMS = frozenset({"RMSNormalization", "SimplifiedLayerNormalization"})
SKIP_NORMS = _group(Family.SKIP_NORM)
ATTENTIONS = _group(Family.ATTENTION)
RECURRENCES = _group(Family.RECURRENCE)
RANDOM = _group(Family.RANDOM)
CONTROL_FLOW = _group(Family.CONTROL_FLOW)
# These keep each element once.
REARRANGING = _group(Family.RESHAPE, Family.TRANSPOSE, Family.IDENTITY)
# These only copy elements of their data inputs.
COPYING = REARRANGING | _group(Family.CUT, Family.COPY)
# Each element of the result comes from one element of each input, after broadcasting.
BROADCASTING = _group(Family.BROADCASTING, Family.COMPARISON)
# Each element of the result comes from the same element of the first input.
POINTWISE = _group(Family.POINTWISE, Family.CAST, Family.IDENTITY)
# Every matrix product, on dense or on quantised weights.
PRODUCTS = _group(Family.CONTRACTION, Family.QUANTISED_PRODUCT)
# These sum over channels, and so end every search for the steps around one block.
MIXING = PRODUCTS | CONVOLUTIONS
# These stand for several plain nodes, and not every runtime or device has them. Quantised
# products are no part of that: they only ever replace their like.
FUSED = frozenset(name for name in OPERATORS if "." in name) - PRODUCTS
FUSED |= NORMS | ATTENTIONS | GELUS | _group(Family.ROTARY)
