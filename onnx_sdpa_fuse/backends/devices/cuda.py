"""`--device cuda`, and `--device cuda-sm75` for Turing."""

import dataclasses

from onnx_sdpa_fuse.backends.device import Device, reasons
from onnx_sdpa_fuse.backends.devices.providers import CUDA, HOST
from onnx_sdpa_fuse.backends.kernels import SHORTEST_EFFICIENT
from onnx_sdpa_fuse.operators import (
    ATTENTIONS,
    BIAS_ADD,
    BIAS_SPLIT_GELU,
    GROUP_NORM,
    GROUP_QUERY,
    MOE,
    MULTI_HEAD,
    NHWC_CONV,
    PAGED_ATTENTION,
    PROJECTING_ATTENTION,
    QUANTISED_MOE,
    STANDARD_ATTENTION,
    SWIGLU,
)
from onnx_sdpa_fuse.precisions import BRAIN, HALF, SINGLE

_FOR_FLOAT16 = (PROJECTING_ATTENTION, NHWC_CONV, GROUP_NORM, BIAS_ADD, BIAS_SPLIT_GELU, SWIGLU)

ANY_NVIDIA = Device(
    name="cuda",
    title="CUDA",
    provider=CUDA,
    attention=(PROJECTING_ATTENTION, MULTI_HEAD, STANDARD_ATTENTION, GROUP_QUERY),
    also_runs_on=(HOST,),
    slow={
        **reasons(
            f"in float32 it runs unfused below {SHORTEST_EFFICIENT} tokens", [MULTI_HEAD], SINGLE
        ),
        **reasons("it is measured to pay only in float16", _FOR_FLOAT16, SINGLE, BRAIN),
    },
    needs_newer=dict.fromkeys((MOE, QUANTISED_MOE), "Ampere or later"),
    fast_precision=HALF,
    guard_waits=True,
    bias_costs_a_pass=True,
    minds_operand_order=True,
    chooses_kernels=True,
    planned=frozenset({HALF, BRAIN}),
    counts_slowly=frozenset({HALF, BRAIN}),
    breaks_ties_as_top_k=frozenset({HALF, BRAIN}),
    rotates_by_head=frozenset({HALF, BRAIN}),
    convolves_any_state=True,
    shared_memory=64 * 2**10,  # Of a T4.
)

TURING = dataclasses.replace(
    ANY_NVIDIA,
    name="cuda-sm75",
    title="a T4",
    faults={
        **reasons("a T4 has no bfloat16 arithmetic", ATTENTIONS | {"MatMul"}, BRAIN),
        **reasons("its kernels need Ampere or later", [MOE, QUANTISED_MOE]),
    },
    needs_newer={},
    slow={
        **ANY_NVIDIA.slow,
        **reasons("without flash attention, it copies its pages for each head", [PAGED_ATTENTION]),
    },
    planned=frozenset(),
    counts_slowly=frozenset(),
    repeats_whole_cache=True,
)
