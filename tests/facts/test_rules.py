"""Every shape and value rule against what onnxruntime computes, on generated nodes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.equivalents import EQUIVALENTS
from onnx_sdpa_fuse.facts import fused_shapes, shape_rules, value_rules
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.symbolic import sizes
from tests.support import evaluate, session

LARGEST = np.iinfo(np.int64).max


class Case:
    """One random node. Its inputs are given at run time, or made of constants and sizes."""

    def __init__(self, seed, has_values):
        self.random, self.has_values = np.random.default_rng(seed), has_values
        self.nodes, self.stored, self.declared, self.feed = [], [], [], {}
        self.opset = 24

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def shape(self, lowest_rank=1, highest_rank=3):
        return [self.int(1, 4) for _ in range(self.int(lowest_rank, highest_rank))]

    def axis(self, shape):
        return self.int(-len(shape), len(shape) - 1)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.int(1, rank)]
        return [int(axis) - rank * self.int(0, 1) for axis in chosen]

    def narrowed(self, shape):
        return [self.pick(size, size, 1) for size in shape][self.int(0, len(shape)) :]

    def constant(self, content, dtype=np.int64):
        name = f"c{len(self.stored)}"
        self.stored.append(onnx.numpy_helper.from_array(np.array(content, dtype), name))
        return name

    def input(self, shape, dtype=np.float32, fixed=()):
        name, array = f"x{len(self.feed)}", self.random.uniform(0.5, 2, shape).astype(dtype)
        dims = [
            size if axis in fixed else self.pick(size, f"{name}_{axis}")
            for axis, size in enumerate(shape)
        ]
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        self.declared.append(onnx.helper.make_tensor_value_info(name, code, dims))
        self.feed[name] = array
        return name

    def tensor(self, shape, dtype=None):
        if not self.has_values:
            return self.input(shape, dtype or np.float32)
        if dtype is None and len(shape) == 1 and self.int(0, 1):
            return self.op("Shape", self.input(self.shape(shape[0], shape[0])))
        signs = self.random.choice([1, 1, 1, -1], shape) if dtype is None else 1
        numbers = self.random.integers(dtype is not bool, 2 if dtype is bool else 9, shape)
        return self.constant(numbers * signs, dtype or np.int64)

    def op(self, kind, *inputs, outputs=1, **attributes):
        domain, _, op_type = kind.rpartition(".")
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(
            onnx.helper.make_node(op_type, names, results, domain=domain, **attributes)
        )
        return results[0]

    def model(self):
        outputs = [onnx.ValueInfoProto(name=name) for name in self.nodes[-1].output]
        graph = onnx.helper.make_graph(self.nodes, "g", self.declared, outputs, self.stored)
        opsets = [("", self.opset), ("com.microsoft", 1)]
        imports = [onnx.helper.make_opsetid(*each) for each in opsets]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=11)


def mixture(case, kind):
    rows = case.int(1, 4)
    tokens, logits, first, second = map(case.input, ([rows, 4], [rows, 2], [2, 16, 4], [2, 4, 8]))
    case.op(kind, tokens, logits, first, "", second, k=1, activation_type="swiglu", swiglu_fusion=1)


def quantised_mixture(c, kind):
    rows = c.int(1, 4)
    stored = []
    for outputs, inputs in ((32, 16), (16, 16)):
        codes, scales = np.ones((2, outputs, inputs)), np.ones((2, outputs))
        stored += [c.constant(codes, np.uint8), c.constant(scales, np.float32), ""]
    settings = {"k": 1, "activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": 8}
    c.op(kind, c.input([rows, 16]), c.input([rows, 2]), *stored, **settings)


def group_router(c, kind):
    logits, bias = c.input([*c.shape(1, 2), 8]), c.input([8])
    c.op(kind, logits, bias, n_group=2, topk_group=1, group_topk=2, top_k=2)


def three_axis_rotary(c, kind):
    batch, length = c.shape(2, 2)
    x, table = c.input([batch, 2, length, 8]), c.input([length, 4])
    c.op(kind, x, np.zeros((3, batch, length)), table, table, mrope_section=[2, 1, 1])


def gated_norm(c, kind):
    shape = c.shape(2, 3)
    c.op(kind, c.input(shape), c.input(shape[-1:]), c.input(shape))


def causal_conv(c, kind):
    batch, length, channels, taps = c.shape(4, 4)
    is_last = c.int(0, 1)
    x = c.input([batch, length, channels] if is_last else [batch, channels, length])
    weights = c.input([channels, 1, taps + 1])
    c.op(kind, x, weights, outputs=2, channels_last=is_last, dilation=c.int(1, 2))


def delta_net(c, kind):
    batch, length = c.shape(2, 2)
    shapes = c.pick([[1, 4], [1, 4], [2, 8]], [[24], None, None])
    tokens = [c.input([batch, length, *each]) if each else "" for each in shapes]
    gates = [c.input([batch, length, 2]) for _ in range(2)]
    c.op(kind, *tokens, "", *gates, c.input([batch, 2, 8, 4]), outputs=2)


def unary(dtype=np.float32, **attributes):
    return lambda c, kind: c.op(kind, c.tensor(c.shape(), dtype), **attributes)


def broadcasting(*dtypes, **attributes):
    def make(c, kind):
        shape = c.shape()
        inputs = [c.tensor(c.narrowed(shape), dtype) for dtype in dtypes or (None, None)]
        c.op(kind, *inputs, **attributes)

    return make


def per_channel(count, outputs=1, has_skip=False):
    def make(c, kind):
        shape = c.shape(3, 3)
        inputs = [c.tensor(shape) for _ in range(1 + has_skip)]
        c.op(kind, *inputs, *(c.tensor(shape[-1:]) for _ in range(count)), outputs=outputs)

    return make


def reduce(c, kind):
    shape = c.shape(1, c.pick(1, 3))  # Only vectors have their elements evaluated.
    axes = c.pick([], c.axes(len(shape)), c.axes(len(shape)))
    settings = {"keepdims": c.int(0, 1), "noop_with_empty_axes": c.int(0, 1)}
    c.op(kind, c.tensor(shape), axes, **settings)


def product(c, kind):
    rows, inner, columns = c.shape(3, 3)
    batch = [] if kind == "Gemm" else c.shape(0, 2)
    flips = {name: c.int(0, 1) * (kind != "MatMul") for name in ("transA", "transB")}
    shapes = [rows, inner][:: 1 - 2 * flips["transA"]], [inner, columns][:: 1 - 2 * flips["transB"]]
    inputs = (c.tensor(c.narrowed(batch) + shape) for shape in shapes)
    c.op(kind, *inputs, **{name: 1 for name, flips in flips.items() if flips})


def einsum(c, kind):
    b, i, j, d = c.shape(4, 4)
    equation = c.pick("bid,bjd->bij", "...id,...jd->...ji", "bid,bjd", "bid,bjd->jb i")
    c.op(kind, c.tensor([b, i, d]), c.tensor([b, j, d]), equation=equation)


def concat(c, kind):
    shape = c.shape(1, 2)
    axis, parts = c.axis(shape), []
    for _ in range(c.int(1, 3)):
        shape[axis] = c.int(1, 3)
        parts.append(c.tensor(shape))
    c.op(kind, *parts, axis=axis)


def split(c, kind):
    shape, lengths = c.shape(), c.shape(2, 3)
    axis, is_even = c.axis(shape), c.int(0, 1)
    shape[axis] = 3 * len(lengths) - c.int(0, 1) if is_even else sum(lengths)
    inputs, settings = ([], {"num_outputs": len(lengths)}) if is_even else ([lengths], {})
    c.op(kind, c.tensor(shape), *inputs, outputs=len(lengths), axis=axis, **settings)


def slice_(c, kind):
    shape = c.shape()
    axes = c.axes(len(shape))
    steps = [c.pick(1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [c.int(-6, 6) for _ in axes]
    stops = [c.pick(c.int(-6, 6), LARGEST if step > 0 else -LARGEST) for step in steps]
    c.op(kind, c.tensor(shape), starts, stops, axes, steps)


def resize(c, kind):
    shape = c.shape()
    if c.int(0, 1):
        return c.op(kind, c.tensor(shape), "", "", [c.int(1, 6) for _ in shape])
    scales = [c.pick(1, 2, 3, 1.7) for _ in shape]
    return c.op(kind, c.tensor(shape), "", c.constant(scales, np.float32))


def integer_product(c, kind):
    data, scale = c.input([*c.shape(1, 2), 4], np.uint8, fixed=()), c.constant(1, np.float32)
    return c.op(kind, data, c.constant(np.ones((4, c.int(1, 5))), np.uint8), scale, scale)


def embedding_with_norm(c, kind):
    ids, width = c.input(c.shape(2, 2), np.int32), c.int(1, 5)
    table, gain = (c.constant(np.ones(each), np.float32) for each in ((8, width), width))
    return c.op(kind, ids, "", table, table, "", gain, gain, ids, outputs=2)


def quantised_lookup(c, kind):
    bits = c.pick(4, 8)
    table, scales = np.ones((3, 32 * bits // 8)), np.ones((3, 2))
    inputs = c.constant(table, np.uint8), c.input(c.shape(), np.int64), c.constant(scales, "f")
    return c.op(kind, *inputs, bits=bits, block_size=16)


def gather(c, kind):
    shape = c.shape(1, 2)
    axis = c.axis(shape)
    indices = c.random.integers(-shape[axis], shape[axis], c.shape(0, 1))
    c.op(kind, c.tensor(shape), indices, axis=axis)


def pad(c, kind):
    shape = c.shape()
    axes = c.pick(None, c.axes(len(shape)))
    pads = [c.int(0, 3) for _ in 2 * (axes or shape)]
    c.op(kind, c.tensor(shape), pads, *(["", axes] if axes else []))


def reshape(c, kind):
    first, second, third = shape = c.shape(3, 3)
    wanted = c.pick([0, -1], [-1, third], [first * second, third], [0, 0, 1, -1], [-1])
    c.op(kind, c.tensor(shape), wanted)


def squeeze(c, kind):
    shape = c.shape()
    axes = c.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    c.op(kind, c.tensor(shape), *c.pick([axes], []))


def unsqueeze(c, kind):
    rank = c.int(2, 4)
    axes = c.axes(rank)
    c.op(kind, c.tensor(c.shape(rank - len(axes), rank - len(axes))), axes)


def with_shape(make):
    def made(c, kind):
        shape = c.shape()
        first, *others = make(c, shape)
        settings = others.pop() if others and isinstance(others[-1], dict) else {}
        c.op(kind, first, *others, **settings)

    return made


def count(c, kind):
    stop = c.op("Gather", c.op("Shape", c.input([c.int(1, 9)])), 0)
    c.op(kind, c.int(-2, 4), stop, c.int(1, 3))


def convolve(c, kind):
    settings = {name: [c.int(1, 2), c.int(1, 2)] for name in ("strides", "dilations")}
    weights = c.constant(np.ones((4, 1, 2, 3)), np.float32)
    image = c.tensor([c.int(1, 2), 2, c.int(5, 9), c.int(5, 9)])
    c.op(kind, image, weights, group=2, pads=[c.int(0, 2) for _ in range(4)], **settings)


def attention(c, kind):
    batch, length, past = c.shape(3, 3)
    kv_heads = 4 if "MultiHead" in kind else 2
    inputs = [c.input([batch, length, 8 * heads], fixed=[2]) for heads in (4, kv_heads, kv_heads)]
    cache = [c.input([batch, kv_heads, past, 8], fixed=[1, 3]) for _ in range(2)]
    if kind == "Attention":
        c.op(kind, *inputs, "", *cache, outputs=3, q_num_heads=4, kv_num_heads=2)
    else:
        c.op(kind, *inputs, "", "", "", *cache, outputs=3, num_heads=4)


def group_query(c, kind):
    length, past, spare = c.int(1, 4), c.int(1, 4), c.pick(0, 9)
    widths = c.pick([32, 16, 16], [64, 0, 0])
    inputs = [c.input([1, length, width], fixed=[2]) if width else "" for width in widths]
    cache = [c.input([1, 2, past + spare, 8], fixed=[1, 3]) for _ in range(2)]
    lengths = c.constant([past + length - 1], np.int32), c.constant(past + length, np.int32)
    c.op(kind, *inputs, *cache, *lengths, outputs=3, num_heads=4, kv_num_heads=2)


def rotary(c, kind):
    batch, length = c.shape(2, 2)
    x, table = c.tensor([batch, 2, length, 8]), c.tensor([length, 4])
    positions = np.zeros((batch, length))
    c.op(
        kind,
        x,
        *([table, table, positions] if kind == "RotaryEmbedding" else [positions, table, table]),
    )


def projection(c, kind):
    x = c.tensor([*c.shape(2, 2), 16])
    if kind.endswith("Attention"):
        c.op(kind, x, c.tensor([16, 24]), c.tensor([24]), num_heads=2)
    elif kind.endswith("NBits"):
        stored = c.constant(np.ones((5, 1, 8)), np.uint8), c.constant([1] * 5, np.float32)
        c.op(kind, x, *stored, K=16, N=5, bits=4, block_size=16)
    else:
        c.op(kind, x, c.constant(np.ones((16, 5)), np.uint8), c.constant(1, np.float32))


def one_hot(c, kind):
    depth = c.int(2, 4)
    indices = c.random.integers(-depth, depth, c.shape(1, 2))
    c.op(kind, indices, depth, [0, c.int(1, 5)], axis=c.pick(-1, 0))


def non_zero(c, kind):
    limit = c.int(1, 4)
    counts = [[limit + c.pick(0, 0, 0, 1, -1)] for _ in range(c.int(1, 3))]
    c.op(kind, c.op("Less", c.op("Range", c.int(-1, 0), limit, c.pick(1, 1, 1, 2)), counts))


FILL = onnx.numpy_helper.from_array(np.array([7]))
MAKERS = {
    **dict.fromkeys(operators.POINTWISE | operators.SOFTMAXES | {"Dropout"}, unary()),
    **dict.fromkeys(operators.BROADCASTING, broadcasting()),
    **dict.fromkeys(("Identity", "Neg", "Abs"), unary(None)),
    **dict.fromkeys(("And", "Or", "Xor"), broadcasting(bool, bool)),
    **dict.fromkeys(operators.REDUCTIONS, reduce),
    **dict.fromkeys(operators.CONTRACTIONS, product),
    **dict.fromkeys((*operators.NORMS, "com.microsoft.BiasGelu"), per_channel(1)),
    **dict.fromkeys(operators.SKIP_NORMS, per_channel(1, outputs=4, has_skip=True)),
    **dict.fromkeys((operators.STANDARD_ATTENTION, operators.MULTI_HEAD), attention),
    **dict.fromkeys(("RotaryEmbedding", operators.ROTARY), rotary),
    **dict.fromkeys(
        (f"com.microsoft.{name}" for name in ("Attention", "MatMulNBits", "DynamicQuantizeMatMul")),
        projection,
    ),
    operators.MOE: mixture,
    operators.QUANTISED_MOE: quantised_mixture,
    operators.GROUP_ROUTER: group_router,
    operators.THREE_AXIS_ROTARY: three_axis_rotary,
    operators.GATED_RMS_NORM: gated_norm,
    operators.CAUSAL_CONV: causal_conv,
    operators.DELTA_NET: delta_net,
    "com.microsoft.MatMulIntegerToFloat": integer_product,
    "com.microsoft.EmbedLayerNormalization": embedding_with_norm,
    operators.QUANTISED_GATHER: quantised_lookup,
    operators.GROUP_QUERY: group_query,
    "Cast": lambda c, kind: unary(c.pick(None, np.float32), to=c.pick(1, 6, 7, 9, 10))(c, kind),
    "CastLike": lambda c, kind: c.op(kind, c.tensor(c.shape()), c.constant(0, np.float32)),
    "Concat": concat,
    "ConstantOfShape": with_shape(lambda c, shape: (shape, {"value": FILL})),
    "Conv": convolve,
    "CumSum": with_shape(lambda c, shape: (c.tensor(shape), c.axis(shape))),
    "Einsum": einsum,
    "Expand": with_shape(lambda c, shape: (c.tensor(c.narrowed(shape)), c.narrowed(shape))),
    "Flatten": with_shape(lambda c, shape: (c.tensor(shape), {"axis": c.axis(shape)})),
    "Gather": gather,
    "GroupNormalization": lambda c, kind: c.op(
        kind, c.tensor([c.int(1, 3), 4, 3]), c.tensor([4]), c.tensor([4]), num_groups=2
    ),
    "Mod": lambda c, kind: broadcasting(*[np.int64 if c.has_values else None] * 2, fmod=1)(c, kind),
    "NonZero": non_zero,
    "Not": unary(bool),
    "OneHot": one_hot,
    "Pad": pad,
    "Pow": broadcasting(np.float32, np.float32),
    "Range": count,
    "Reshape": reshape,
    "Resize": resize,
    "ScatterND": with_shape(lambda c, shape: (c.tensor(shape), [[0]], c.tensor([1, *shape[1:]]))),
    "Shape": with_shape(lambda c, s: (c.input(s), {"start": c.int(-4, 2), "end": c.int(-2, 4)})),
    "Size": lambda c, kind: c.op(kind, c.input(c.shape())),
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "TensorScatter": lambda c, kind: c.op(kind, c.tensor([1, 2, 5, 3]), c.tensor([1, 2, 2, 3])),
    "Tile": with_shape(lambda c, shape: (c.tensor(shape), [c.int(1, 3) for _ in shape])),
    "Transpose": with_shape(
        lambda c, shape: (c.tensor(shape), {"perm": c.random.permutation(len(shape)).tolist()})
    ),
    "Trilu": lambda c, kind: c.op(kind, c.tensor(c.shape(2, 3)), c.int(-1, 1)),
    "Unsqueeze": unsqueeze,
    "Where": broadcasting(bool, None, None),
}
ONLY_ON_CUDA = EQUIVALENTS.keys()
SHAPE_RULES = shape_rules.RULES | fused_shapes.RULES


def outcomes(kind, has_values):
    """For each output of several nodes: its facts, its array, and the numbers of the symbols."""
    for seed in range(40):
        case = Case(seed, has_values)
        MAKERS[kind](case, kind)
        model = ir.from_proto(case.model())
        facts, arrays = (
            infer(model)[model.graph],
            session(case.model(), optimise=False).run(None, case.feed),
        )
        for value, array in zip(model.graph.outputs, arrays, strict=True):
            yield facts, value, array, case.feed


def is_derived(found, value):
    """Whether the rule gave these sizes, rather than leaving them to the run."""
    return all(symbol.source is not value for size in found for symbol in sizes.symbols(size))


def numbers(found, feed):
    return [evaluate(size, lambda s: feed[s.source.name].shape[s.position]) for size in found]


@pytest.mark.parametrize("kind", sorted(SHAPE_RULES.keys() - ONLY_ON_CUDA))
def test_shape_rule(kind):
    checked = 0
    for facts, value, array, feed in outcomes(kind, has_values=False):
        if facts.has_shape(value) and is_derived(facts.shape(value), value):
            assert numbers(facts.shape(value), feed) == list(array.shape), value.producer()
            assert facts.dtype(value).numpy() == array.dtype
            checked += 1
    assert checked >= 10


@pytest.mark.parametrize("kind", sorted(value_rules.RULES))
def test_value_rule(kind):
    checked = 0
    for facts, value, array, feed in outcomes(kind, has_values=True):
        data = facts.raw(value).data
        if data is not None and (data.dtype != object or is_derived(data.flat, value)):
            found = numbers(data.flat, feed) if data.dtype == object else data.ravel()
            np.testing.assert_allclose(
                found, array.ravel(), rtol=1e-6, err_msg=str(value.producer())
            )
            checked += 1
    assert checked >= 5
