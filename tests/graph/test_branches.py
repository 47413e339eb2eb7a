"""Guards become a few `If`s around whole stacks, in a model that other tools accept."""

from collections import Counter

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.support import MASK_STYLES, assert_same_outputs, count, feed_for, nodes, parse

WIDTH = 32
LAYER = """
    q# = MatMul(x#, wq#) k# = MatMul(x#, wk#) v# = MatMul(x#, wv#)
    q4# = Reshape(q#, split) k4# = Reshape(k#, split) v4# = Reshape(v#, split)
    qt# = Transpose <perm = [0, 2, 1, 3]> (q4#)
    kt# = Transpose <perm = [0, 2, 3, 1]> (k4#)
    vt# = Transpose <perm = [0, 2, 1, 3]> (v4#)
    product# = MatMul(qt#, kt#) scaled# = Mul(product#, scale) scores# = Add(scaled#, BIAS)
    weights# = Softmax <axis = -1> (scores#)
    heads# = MatMul(weights#, vt#) tokens# = Transpose <perm = [0, 2, 1, 3]> (heads#)
    mixed# = Reshape(tokens#, merge)
    turned# = Transpose(wo#) out# = MatMul(mixed#, turned#) gate# = GATE(out#) NEXT = Add(x#, gate#)
"""


def stack(depth, masks=1, gate="Tanh"):
    """Layers that take turns in reading `masks` padding masks."""
    inputs = "".join(f", int64[B,S] mask{at}" for at in range(masks))
    text = "zero = ConstantOfShape(single)"
    for at in range(masks):
        text += f""" wide{at} = Unsqueeze(mask{at}, axes) keep{at} = Cast <to = 9> (wide{at})
            bias{at} = Where(keep{at}, zero, lowest)"""
    for at in range(depth):
        layer = LAYER.replace("#", str(at)).replace("BIAS", f"bias{at % masks}")
        text += layer.replace("GATE", gate).replace("NEXT", f"x{at + 1}")
    model = parse(f"""<ir_version: 9, opset_import: ["": 18]>
        stack (float[B,S,{WIDTH}] x0 {inputs}) => (float[B,S,{WIDTH}] x{depth})
        <int64[4] split = {{0, 0, 2, 16}}, int64[3] merge = {{0, 0, {WIDTH}}},
         int64[2] axes = {{1, 2}}, int64[1] single = {{1}}, float scale = {{0.25}},
         float lowest = {{-3.4028235e38}}> {{ {text} }}""")
    random = np.random.default_rng(0)
    for name in (f"w{role}{at}" for at in range(depth) for role in "qkvo"):
        weights = random.normal(0, 0.2, (WIDTH, WIDTH)).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def feeds(model):
    return [feed_for(model, {"B": 3, "S": 9}, style) for style in MASK_STYLES]


def branches(graph):
    return [each.g for node in nodes(graph) for each in node.attribute if each.HasField("g")]


def is_sorted(graph, known=frozenset()):
    known = {"", *known, *(each.name for each in (*graph.input, *graph.initializer))}
    for node in graph.node:
        inner = [each.g for each in node.attribute if each.HasField("g")]
        if not (known.issuperset(node.input) and all(is_sorted(each, known) for each in inner)):
            return False
        known.update(node.output)
    return True


CASES = {
    "two layers": {"depth": 2},
    "twelve layers": {"depth": 12},
    "five masks": {"depth": 10, "masks": 5},
    "three routers": {"depth": 3, "gate": "Softmax"},
    "seven routers": {"depth": 7, "gate": "Softmax"},
}


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    model = stack(**CASES[request.param])
    return model, fuse_sdpa(model)


def test_a_stack_gets_one_to_four_ifs_and_keeps_its_outputs(pair):
    model, fused = pair
    assert 1 <= count(fused, "If") <= 4
    assert_same_outputs(model, fused, feeds(model))


def test_masks_of_one_stack_may_be_padded_in_different_ways():
    model = stack(4, masks=2)
    mixed = [one | {"mask1": other["mask1"]} for one in feeds(model) for other in feeds(model)]
    assert_same_outputs(model, fuse_sdpa(model), mixed)


def test_weights_are_held_and_prepared_once(pair):
    model, fused = pair
    held = [each for graph in (fused.graph, *branches(fused.graph)) for each in graph.initializer]
    held += [each.t for node in nodes(fused.graph) for each in node.attribute]
    names = [each.name for each in model.graph.initializer if each.name.startswith("w")]
    assert sorted(each.name for each in held if np.prod(each.dims) >= WIDTH) == sorted(names)
    turned = [node.input[0] for node in nodes(fused.graph) if node.op_type == "Transpose"]
    assert sorted(each for each in turned if each in names) == sorted(names[3::4])


def test_names_are_unique_and_nodes_sorted(pair):
    _, fused = pair
    every = list(nodes(fused.graph))
    for names in ([node.name for node in every], [name for n in every for name in n.output]):
        assert [name for name, times in Counter(filter(None, names)).items() if times > 1] == []
    assert is_sorted(fused.graph)
    onnx.checker.check_model(fused, full_check=True)


def test_the_result_of_each_block_keeps_the_name_that_the_report_gives():
    model = stack(3)
    names = {name for node in nodes(fuse_sdpa(model).graph) for name in node.output}
    assert {block.output for block in analyze(model).fused} <= names


@pytest.mark.parametrize(("reader", "maker"), [("Identity", "Add"), ("Round", "Reshape")])
def test_a_result_that_a_node_on_the_host_may_read_leaves_through_a_fence(reader, maker):
    model = stack(2)
    model.graph.output.add().CopyFrom(model.graph.output[0])
    model.graph.output[0].name = "x1"
    next(node for node in model.graph.node if node.output == ["v1"]).input[0] = "read"
    model.graph.node.append(onnx.helper.make_node(reader, ["x1"], ["read"]))
    fused = fuse_sdpa(model)
    (branch,) = (each for each in branches(fused.graph) if each.doc_string == "otherwise")
    makers = {name: node.op_type for node in branch.node for name in node.output}
    assert makers[branch.output[0].name] == maker
    assert_same_outputs(model, fused, feeds(model))


def test_the_summands_of_a_residual_are_declared_alike_within_a_branch():
    """Only then does onnxruntime fuse them with a norm."""
    for branch in branches(fuse_sdpa(stack(3)).graph):
        shapes = {each.name: each.type.tensor_type.shape for each in branch.value_info}
        for node in (each for each in branch.node if each.output[0].startswith("x2")):
            first, second = (shapes[name] for name in node.input)
            assert first == second and all(dim.ListFields() for dim in first.dim)


def test_a_second_run_changes_nothing(pair):
    _, fused = pair
    assert fuse_sdpa(fused) == fused
