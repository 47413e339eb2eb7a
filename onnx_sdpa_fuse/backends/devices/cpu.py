"""`--device cpu`."""

from onnx_sdpa_fuse.backends.device import Device, reasons
from onnx_sdpa_fuse.backends.devices.providers import CUDA, HOST
from onnx_sdpa_fuse.backends.releases import HEAD_NORMS
from onnx_sdpa_fuse.operators import (
    GROUP_QUERY,
    MULTI_HEAD,
    PROJECTING_ATTENTION,
    SKIP_NORMS,
    STANDARD_ATTENTION,
)
from onnx_sdpa_fuse.precisions import BRAIN, HALF, SINGLE

CPU = Device(
    name="cpu",
    title="the CPU",
    provider=HOST,
    attention=(STANDARD_ATTENTION, GROUP_QUERY, MULTI_HEAD, PROJECTING_ATTENTION),
    also_runs_on=(CUDA,),
    slow={
        **reasons("packing is measured to pay only on CUDA", [PROJECTING_ATTENTION]),
        **reasons(
            "on the CPU, its 16-bit kernel is slower than no fusion",
            [STANDARD_ATTENTION],
            HALF,
            BRAIN,
        ),
        **reasons(
            "on the CPU, its float32 kernel is slower on short lengths", [GROUP_QUERY], SINGLE
        ),
        **reasons("on the CPU, a sum and a norm are faster", SKIP_NORMS, SINGLE),
    },
    lacks=frozenset({HEAD_NORMS}),
    always_gains=False,
    gathers_by_slice=True,
    favours_int8=True,
    tiles_attention=True,
)
