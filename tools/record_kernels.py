"""Record what the operators that only CUDA has give on small inputs. This needs a GPU.

    python -m tools.record_kernels [FOLDER]

It writes one file for the GPU and the release of onnxruntime. tests/check/test_equivalents.py
holds the equivalents against every such file, on any machine.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.running.sessions import Session, installed_release, provider_here

RECORDINGS = Path(__file__).parent.parent / "tests/check/recordings"
_RANDOM = np.random.default_rng(0)


def halves(*shape):
    return _RANDOM.standard_normal(shape).astype(np.float16)


def floats(*shape):
    return _RANDOM.standard_normal(shape, np.float32)


def model_of(operator, *inputs, outputs=1, **attributes):
    """One node. Only its first input is fed, as some kernels want the others stored."""
    domain, _, name = operator.rpartition(".")
    names = [f"input{at}" if each is not None else "" for at, each in enumerate(inputs)]
    results = [f"output{at}" for at in range(outputs)]
    half, declare = onnx.TensorProto.FLOAT16, onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [declare(names[0], half, inputs[0].shape)],
        [declare(each, half, None) for each in results],
        [onnx.numpy_helper.from_array(a, n) for n, a in zip(names, inputs, strict=True) if n][1:],
    )
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(domain, 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), inputs[0]


def by_role(operator, **inputs):
    roles = operators.record(operator).inputs
    return [inputs.get(role) for role in roles[: 1 + max(map(roles.index, inputs))]]


def images():
    settings = {"kernel_shape": [3, 2], "strides": [2, 1], "dilations": [1, 2], "group": 2}
    weights = halves(6, 3, 2, 4)
    yield (
        "convolution",
        model_of(operators.NHWC_CONV, halves(2, 7, 6, 8), weights, pads=[1, 2, 1, 2], **settings),
    )
    image, affine = halves(2, 5, 3, 12), (floats(12), floats(12))
    for activation in (0, 1):
        settings = {"groups": 2, "epsilon": 0.1, "activation": activation}
        yield f"group norm {activation}", model_of(operators.GROUP_NORM, image, *affine, **settings)
    for name, skip in ("image", halves(2, 5, 3, 12)), ("row", halves(2, 1, 1, 12)):
        inputs = (image, *affine, skip, halves(12))
        yield f"skip {name}", model_of(operators.SKIP_GROUP_NORM, *inputs, outputs=2, **settings)


def flat_images():
    """Each group is one number throughout, from 0.01 to 1,000."""
    levels = np.geomspace(0.01, 1000, 16).astype(np.float16).repeat(4)
    image, ones = np.tile(levels, (1, 33, 31, 1)), np.ones(64, np.float32)
    for name, epsilon in ("flat", 1e-5), ("centring", 2.0**60):
        gain = ones * (2**29 if name == "centring" else 1)
        settings = {"groups": 16, "epsilon": epsilon, "activation": 0}
        yield name, model_of(operators.GROUP_NORM, image, gain, 0 * ones, **settings)


def layers():
    rows = halves(2, 2, 320)
    yield "bias and residual", model_of(operators.BIAS_ADD, rows, halves(320), halves(2, 2, 320))
    yield "gated GELU", model_of(operators.BIAS_SPLIT_GELU, halves(1, 2, 2560), halves(2560))
    yield "gated SiLU", model_of(operators.SWIGLU, halves(2, 3, 32), activation_alpha=1.5)


def real_tokens():
    """Three rows of 5, 1 and 18 tokens."""
    lengths, starts = np.array([5, 1, 18]), np.array([0, 5, 6, 24], np.int32)
    is_padding = np.arange(32) >= lengths[:, None]
    offsets = np.argsort(is_padding.ravel(), kind="stable").reshape(3, 32).astype(np.int32)
    inputs = (*halves(3, 24, 32), None, offsets, starts)
    yield "packed", model_of(operators.PACKED_MULTI_HEAD, *inputs, num_heads=2)
    inputs = (*inputs, halves(1, 2, 32, 32))
    yield (
        "packed with a bias",
        model_of(operators.PACKED_MULTI_HEAD, *inputs, num_heads=2, scale=0.5),
    )
    for page, table in (256, [[0], [1], [2]]), (16, [[0, 0], [1, 1], [2, 3]]):
        inputs = by_role(
            operators.PAGED_ATTENTION,
            query=halves(24, 64),
            key=halves(24, 32),
            value=halves(24, 32),
            key_pages=np.zeros((4, page, 2, 16), np.float16),
            value_pages=np.ones((4, page, 2, 16), np.float16),
            starts=starts,
            lengths=np.zeros(3, np.int32),
            indices=np.array(table, np.int32),
            size=np.array([18, 18], np.int32),
        )
        settings = {"num_heads": 4, "kv_num_heads": 2, "scale": 0.5}
        yield f"pages of {page}", model_of(operators.PAGED_ATTENTION, *inputs, **settings)


def head_norms():
    for interleaved, pairs in (0, 16), (1, 8):
        angles = floats(30, pairs)
        inputs = by_role(
            operators.GROUP_QUERY,
            query=halves(2, 5, 128),
            key=halves(2, 5, 64),
            value=halves(2, 5, 64),
            lengths=np.array([4, 4], np.int32),
            size=np.array(5, np.int32),
            cos=np.cos(angles).astype(np.float16),
            sin=np.sin(angles).astype(np.float16),
            positions=_RANDOM.integers(0, 30, (2, 5)),
            query_gain=halves(32),
            key_gain=halves(32),
        )
        settings = {
            "num_heads": 4,
            "kv_num_heads": 2,
            "q_norm_epsilon": 1e-6,
            "k_norm_epsilon": 0.5,
        }
        settings |= {"do_rotary": 1, "rotary_interleaved": interleaved}
        yield (
            f"head norms {interleaved}",
            model_of(operators.GROUP_QUERY, *inputs, outputs=3, **settings),
        )


CASES = dict(
    each for cases in (images, flat_images, layers, real_tokens, head_norms) for each in cases()
)


def recorded():
    arrays = {}
    for name, (model, first) in CASES.items():
        content = model.SerializeToString()
        outputs = Session(content, CUDA, exact=True).run({"input0": first})
        case = {"model": np.frombuffer(content, np.uint8), "input0": first, **outputs}
        arrays |= {f"{name}/{part}": array for part, array in case.items()}
    return arrays


def gpu_name():
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    name = subprocess.run(query, check=True, capture_output=True, text=True).stdout
    return "-".join(re.findall(r"\w+", name.lower()))


if __name__ == "__main__":
    if provider_here(CUDA) != CUDA:
        sys.exit("this needs onnxruntime with CUDA")
    folder = Path(sys.argv[1]) if sys.argv[1:] else RECORDINGS
    np.savez_compressed(folder / f"{gpu_name()}-{installed_release()}.npz", **recorded())
