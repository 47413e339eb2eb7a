"""`--device webgpu`: onnxruntime's WebGPU provider, native or in a browser."""

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends import releases
from onnx_sdpa_fuse.backends.device import Device, reasons
from onnx_sdpa_fuse.backends.devices.providers import HOST, WEBGPU
from onnx_sdpa_fuse.operators import GROUP_QUERY, MULTI_HEAD, PROJECTING_ATTENTION
from onnx_sdpa_fuse.precisions import HALF

_ATTENTION = (PROJECTING_ATTENTION, MULTI_HEAD, GROUP_QUERY)
# The provider takes a node by its operator and types, and ignores what it cannot serve. So an
# operator is emitted only once the tests have run it there, in every form that this tool writes.
_TESTED = {
    *_ATTENTION,
    *operators.NORMS,
    *operators.SKIP_NORMS,
    *operators.GELUS,
    operators.BIAS_GELU,
    operators.QUICK_GELU,
    operators.ROTARY,
    "RotaryEmbedding",
}

ANY_WEBGPU = Device(
    name="webgpu",
    title="WebGPU",
    provider=WEBGPU,
    attention=_ATTENTION,
    also_runs_on=(HOST,),
    faults=reasons("it is not known to be right on WebGPU", operators.FUSED - _TESTED),
    lacks=frozenset(
        {
            releases.COUNTED_QUERIES,
            releases.EMPTY_REDUCTION,
            releases.FLATTENING_SOFTMAX,
            releases.GAIN_BY_ROW,
            releases.GIVEN_POSITIONS,
            releases.HEAD_NORMS,
            releases.SOFT_CAP,
            releases.TINY_EPSILON,
            releases.WINDOW,
        }
    ),
    newest_opset=21,  # From 22 on, Sin, Cos, If and the pools lose their kernels.
    fast_precision=HALF,
    guard_waits=True,
    has_one_queue=True,
    pays_for_each_node=True,
    flash_head_multiple=4,
    takes_any_bias=True,
    adds_bias_widely=True,
    largest_binding=128 * 2**20,
    sums_narrowly=frozenset({HALF}),
    most_narrow_keys=16384,  # With even weights, it is then off by 3.4%, and at 32,768 by 5.4%.
    variance_cancels=True,
)
