"""One attention block, from and to [batch, length, heads * size], beside PyTorch's kernels."""

import contextlib
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.timing.benchmark import median_milliseconds

from . import measure
from .measure import Row


class Case(NamedTuple):
    batch: int
    length: int
    mask: str
    heads: int = 12
    kv_heads: int = 12
    size: int = 64
    dtype: str = "float16"

    def __str__(self):
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        return f"{self.batch}x{self.length}, {heads}x{self.size}, {self.mask}, {self.dtype}"


CASES = [
    *(Case(*shape, mask) for shape in ((16, 512), (64, 197)) for mask in ("none", "padding")),
    Case(4, 1500, "none"),
    Case(2, 4096, "none", 8, 8, 40),
    Case(8, 1024, "causal"),
    Case(1, 4096, "causal", 32, 8, 128),
    Case(8, 1024, "none", 12, 12, 26),
    Case(16, 512, "none", dtype="float32"),
    Case(64, 197, "padding", dtype="float32"),
    Case(8, 1024, "causal", dtype="float32"),
]
_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
_MASKS = {
    "none": "masked = Identity(scaled)",
    "padding": """flags = Cast<to=9>(mask) axes = Constant<value_ints=[1,2]>()
        keep = Unsqueeze(flags, axes) bias = Where(keep, zero, lowest)
        masked = Add(scaled, bias)""",
    "causal": """square = Shape<start=2>(scaled) full = Expand(lowest, square)
        one = Constant<value_int=1>() bias = Trilu(full, one) masked = Add(scaled, bias)""",
}


def model_of(case):
    batch, length, mask, heads, kv_heads, size, dtype = case
    kind = {"float16": "float16", "float32": "float"}[dtype]

    def repeated(name):
        return f"""{name}4 = Reshape({name}, by_group) {name}5 = Expand({name}4, groups)
            {name}h = Reshape({name}5, by_head)"""

    def tensor(name, count):
        return f"{kind}[{batch},{length},{count * size}] {name}"

    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        block ({tensor("q", heads)}, {tensor("k", kv_heads)}, {tensor("v", kv_heads)},
               int64[{batch},{length}] mask) => ({tensor("y", heads)})
        <int64[4] by_head = {{0,0,{heads},{size}}}, int64[3] flat = {{0,0,-1}},
         int64[5] by_group = {{0,0,{kv_heads},1,{size}}},
         int64[5] groups = {{1,1,1,{heads // kv_heads},1}}>
        {{ qh = Reshape(q, by_head) {repeated("k")} {repeated("v")}
           qt = Transpose<perm=[0,2,1,3]>(qh) kt = Transpose<perm=[0,2,3,1]>(kh)
           vt = Transpose<perm=[0,2,1,3]>(vh) scores = MatMul(qt, kt) scaled = Mul(scores, scale)
           {_MASKS[mask]} weights = Softmax(masked) out = MatMul(weights, vt)
           merged = Transpose<perm=[0,2,1,3]>(out) y = Reshape(merged, flat) }}""")
    for name, number in {"scale": size**-0.5, "zero": 0, "lowest": np.finfo(dtype).min}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(number, dtype), name))
    return model


def _feed(case):
    random = np.random.default_rng(0)
    widths = {"q": case.heads, "k": case.kv_heads, "v": case.kv_heads}
    feed = {
        name: random.standard_normal(
            (case.batch, case.length, count * case.size), np.float32
        ).astype(case.dtype)
        for name, count in widths.items()
    }
    return feed | {"mask": measure.token_mask(case.batch, case.length, "right-padded")}


def _pytorch(case, feed):
    """A run of its SDPA, given a mask that is ready to add."""
    query, key, value = (
        torch.from_numpy(feed[name]).cuda().unflatten(2, (-1, case.size)).transpose(1, 2)
        for name in "qkv"
    )
    hidden = torch.from_numpy(feed["mask"] == 0).cuda()[:, None, None]
    bias = hidden.to(query.dtype) * torch.finfo(query.dtype).min if case.mask == "padding" else None

    def run():
        torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            bias,
            is_causal=case.mask == "causal",
            enable_gqa=case.heads != case.kv_heads,
        ).transpose(1, 2).flatten(2)
        torch.cuda.synchronize()

    return run


def _best_backend(run):
    times = {}
    for backend in _BACKENDS:
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):
            times[backend] = median_milliseconds(run)
    return min(times, key=times.get, default=SDPBackend.MATH)


def _rows(case, path, provider):
    original, feed = model_of(case), _feed(case)
    fused = fuse_sdpa(original, device="cuda" if provider == CUDA else "cpu")
    variants = [("unfused", original, True), ("fused", fused, True)]
    variants += [("fused, cuDNN off", fused, False)] * (provider == CUDA)
    runs, outputs, kernels, backend = {}, {}, {}, SDPBackend.MATH
    for variant, model, has_cudnn in variants:
        measure.set_cudnn(has_cudnn)
        onnx.save(model, path)
        session = measure.open_session(path, provider)
        runs[variant], outputs[variant] = session.bound(feed), session.run(feed)["y"]
        kernels[variant] = "" if model is original else measure.kernels_of(path, feed, provider)
    measure.set_cudnn(True)
    if provider == CUDA:
        runs["PyTorch"] = _pytorch(case, feed)
        backend = _best_backend(runs["PyTorch"])
        kernels["PyTorch"] = backend.name.lower().removesuffix("_attention")
    with sdpa_kernel(backend):
        times = measure.in_turns(runs)
    errors = {name: measure.error_of(outputs["unfused"], each) for name, each in outputs.items()}
    for name, time in times.items():
        yield Row("blocks", str(case), name, time, kernels=kernels[name], error=errors.get(name))


def run(folder, provider, wants):
    for case in CASES:
        yield from _rows(case, folder / "block.onnx", provider)
