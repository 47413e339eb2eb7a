"""Malformed models get a `FuseError` or a refusal, and our own bugs are not taken for either."""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa
from onnx_sdpa_fuse.attention.match import score_rules
from onnx_sdpa_fuse.facts import shape_rules, value_rules
from tests.rule_book import FORMS
from tests.support import rule


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("MatMul(q, kt)", "MatMul(q)", "has 1 inputs"),
        ("MatMul(q, kt)", 'MatMul("", kt)', "lacks its input 0"),
        ("Softmax(scores)", "Softmax <axis = 1.5> (scores)", "'axis' of the wrong type"),
        ("Mul(product, scale)", "Cast(product)", "lacks its attribute 'to'"),
    ],
)
def test_a_malformed_node_is_named(old, new, words):
    with pytest.raises(FuseError, match=words):
        fuse_sdpa(rule("textbook", (old, new)))


@pytest.mark.parametrize("table", [shape_rules.RULES, value_rules.RULES, score_rules.RULES])
def test_a_bug_in_a_rule_is_no_refusal(table, monkeypatch):
    monkeypatch.setitem(table, "Mul", lambda *arguments: None + 1)
    with pytest.raises(TypeError):
        analyze(
            rule(
                "textbook",
                ("Mul(product, scale)", "Mul(product, square) square = Mul(scale, scale)"),
            )
        )


def damage(model, random):
    """Change one attribute, constant, input or declared rank."""
    graph = model.graph
    node = graph.node[random.integers(len(graph.node))]
    tensors = [each for each in graph.initializer if each.int64_data]
    choice, number = random.integers(4), int(random.choice([-7, -2, -1, 0, 1, 2, 3, 5]))
    if choice == 0 and node.attribute:
        attribute = node.attribute[random.integers(len(node.attribute))]
        attribute.i, attribute.ints[:1] = number, [number] * bool(attribute.ints)
    elif choice == 1 and tensors:
        data = tensors[random.integers(len(tensors))].int64_data
        data[random.integers(len(data))] = number
    elif choice == 2:
        del graph.input[random.integers(len(graph.input))].type.tensor_type.shape.dim[:1]
    elif node.input:
        earlier = [
            name for each in graph.node[: list(graph.node).index(node)] for name in each.output
        ]
        names = [each.name for each in (*graph.input, *graph.initializer)] + earlier
        node.input[random.integers(len(node.input))] = random.choice(names)


@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_damaged_models_end_in_a_report_or_a_clear_error(entry):
    for seed in range(int(os.environ.get("DAMAGED_MODELS", 12))):
        model = entry.model
        damage(model, np.random.default_rng(seed))
        try:
            reasons = [each.reason for each in analyze(model).unfused]
        except FuseError as error:
            reasons = [str(error)]
        assert all(len(reason.split()) > 3 for reason in reasons), seed
