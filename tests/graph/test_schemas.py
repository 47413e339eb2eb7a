"""Every change that onnx has made to an operator is accounted for in `schema_changes.txt`."""

import itertools
from collections import defaultdict
from pathlib import Path

import onnx
import pytest

from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.graph.opsets import OLDEST
from tests.graph.test_opsets import CONVERTED, REFUSED

FIRST_LISTED = 9
OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def all_changes():
    """Return the schemas before and after, by operator and opset."""
    history = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        history[schema.name] += [schema] * (schema.domain == "")
    return {
        (new.name, new.since_version): (old, new)
        for schemas in history.values()
        for old, new in itertools.pairwise(sorted(schemas, key=lambda each: each.since_version))
        if new.since_version >= FIRST_LISTED
    }


def listed_verdicts():
    verdicts = {}
    for line in Path(__file__).with_name("schema_changes.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            opset, verdict, *names = line.split()
            verdicts |= {(name, int(opset)): verdict for name in names}
    return verdicts


CHANGES, VERDICTS = all_changes(), listed_verdicts()


def with_verdict(*verdicts):
    return [change for change in CHANGES if VERDICTS.get(change) in verdicts]


def losses(old, new):
    """Yield what a node that was valid before can no longer say, or now has to."""
    if new.deprecated:
        yield "deprecated"
    for name, before in old.attributes.items():
        after = new.attributes.get(name)
        if not after or (after.type, after.default_value) != (before.type, before.default_value):
            yield f"attribute {name}"
    for name, after in new.attributes.items():
        if after.required and not (name in old.attributes and old.attributes[name].required):
            yield f"required {name}"
    for before, after in (old.inputs, new.inputs), (old.outputs, new.outputs):
        yield from (f"dropped {each.name}" for each in before[len(after) :])
        yield from (f"required {e.name}" for e in after[len(before) :] if e.option != OPTIONAL)
        for one, other in zip(before, after, strict=False):
            if other.option not in (one.option, OPTIONAL) or not one.types <= other.types:
                yield f"narrower {one.name}"
    inputs = zip(old.inputs, new.inputs, strict=False)
    for (one, one_after), (other, other_after) in itertools.combinations(inputs, 2):
        is_tied = one_after.type_str == other_after.type_str and len(one.types | other.types) > 1
        if is_tied and one.type_str != other.type_str:
            yield f"tied {one.name} and {other.name}"


def test_no_change_is_unaccounted_for():
    """If a new release of onnx fails this, read the two schemas' texts, and give a verdict."""
    assert sorted(CHANGES.keys() - VERDICTS.keys()) == []
    assert set(VERDICTS.values()) == {"same", "extended", "converted", "refused", "unreached"}


def test_harmless_changes_take_nothing_away():
    lost = {each: list(losses(*CHANGES[each])) for each in with_verdict("same", "extended")}
    assert {change: found for change, found in lost.items() if found} == {}


def test_a_new_attribute_or_input_needs_a_verdict_of_its_own():
    def parts(schema):
        return set(schema.attributes), len(schema.inputs), len(schema.outputs)

    pairs = {each: CHANGES[each] for each in with_verdict("same")}
    assert [each for each, (old, new) in pairs.items() if parts(old) != parts(new)] == []


def test_no_model_is_raised_across_an_unreached_change():
    reached = range(OLDEST + 1, Device.newest_opset + 1)
    assert [(name, opset) for name, opset in with_verdict("unreached") if opset in reached] == []


@pytest.mark.parametrize(("verdict", "cases"), [("converted", CONVERTED), ("refused", REFUSED)])
def test_each_harmful_change_has_a_test(verdict, cases):
    def is_tested(name, since):
        return any(opset < since and f"= {name}" in tail for opset, tail, *_ in cases)

    assert [each for each in with_verdict(verdict) if not is_tested(*each)] == []
