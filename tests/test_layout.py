"""The package's shape: each part imports only from those before it, and never in a circle."""

import ast
import graphlib

from onnx_sdpa_fuse.backends.devices.registry import DEVICES
from onnx_sdpa_fuse.pipeline.table import STAGES
from tests.support import ROOT

PACKAGE = ROOT / "onnx_sdpa_fuse"
ORDER = """version errors precisions symbolic operators graph facts backends options attention
    interface tokens report rewriting routes passes files check pipeline api cli __init__
    __main__""".split()  # noqa: SIM905


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


def imported_by(name):
    """Also within functions, and for type checking."""
    for node in SYNTAX[name]:
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            yield node.module
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


SYNTAX = {
    name_of(path): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    for path in PACKAGE.rglob("*.py")
}
MODULES = {name: set(imported_by(name)) for name in SYNTAX}
IMPORTS = {
    name: {other for other in MODULES if f"{PACKAGE.name}.{other}" in imported}
    for name, imported in MODULES.items()
}


def test_imports_run_one_way():
    def rank(name):
        return ORDER.index(name.partition(".")[0])

    upward = [
        (name, other) for name in IMPORTS for other in IMPORTS[name] if rank(other) > rank(name)
    ]
    assert upward == []
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_no_pass_imports_from_another_and_no_check_imports_one():
    def pass_of(name):
        first, *others = name.split(".")
        return others[0] if first == "passes" and others else None

    crossing = [
        (name, other)
        for name in IMPORTS
        for other in IMPORTS[name]
        if name != "pipeline.table" and pass_of(other) not in (None, pass_of(name))
    ]
    assert crossing == []


def test_few_modules_are_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_only_checks_use_onnxruntime():
    texts = {name_of(path): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    assert {name.partition(".")[0] for name in texts if '"onnxruntime")' in texts[name]} == {
        "check"
    }
    assert not any("onnxruntime" in imported for imported in MODULES.values())


def strays(is_found, *homes):
    """Return the places outside `homes` where `is_found` holds for a node of the syntax tree."""
    return [
        f"{name}:{node.lineno}"
        for name, nodes in SYNTAX.items()
        if not name.startswith(homes)
        for node in nodes
        if is_found(node)
    ]


def mentions(node, *names):
    return getattr(node, "id", None) in names or getattr(node, "attr", None) in names


def compares(node, *names):
    is_test = isinstance(node, ast.Compare | ast.MatchValue)
    return is_test and any(mentions(each, *names) for each in ast.walk(node))


def test_only_the_records_know_which_device_they_are():
    """Everything else asks them what it needs to know."""
    names = {*DEVICES, *(each.provider.name for each in DEVICES.values())}
    records = {name for name in MODULES if name.startswith("backends.devices.")}
    records -= {"backends.devices.registry", "backends.devices.providers"}
    assert [n for n in IMPORTS if IMPORTS[n] & records and not n.startswith("backends")] == []
    assert strays(lambda node: mentions(node, "CUDA"), "backends.devices") == []
    assert (
        strays(lambda e: isinstance(e, ast.Constant) and e.value in names, "backends", "options")
        == []
    )

    def is_identity(node):
        """As `options.device` or `device.name`."""
        owners = {"device": ("options",), "name": ("device", "provider")}
        return isinstance(node, ast.Attribute) and mentions(node.value, *owners.get(node.attr, ()))

    assert strays(is_identity, "backends", "check", "cli", "files", "report") == []


def test_only_the_conversion_and_its_checks_test_for_one_narrow_type():
    """Everything else asks a `Precision`."""
    assert strays(lambda node: mentions(node, "FLOAT16", "BFLOAT16"), "precisions") == []
    homes = ("precisions", "backends", "passes.precision")
    homes += ("check.calibration", "check.running", "check.samples")  # These handle raw arrays.
    assert strays(lambda node: compares(node, "HALF", "BRAIN") and not is_limit(node), *homes) == []


def is_limit(comparison):
    """As `error <= HALF.check_tolerance`, which tests a number and not a type."""
    return any(
        isinstance(each, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for each in ast.walk(comparison)
    )


def test_no_rewrite_takes_a_hint_from_a_name():
    importers = {name.partition(".")[0] for name in IMPORTS if "interface.hints" in IMPORTS[name]}
    assert importers <= {"check", "files", "cli"}


def test_each_stage_comes_after_those_that_it_must_follow():
    earlier = set()
    for stage in STAGES:
        assert stage.name not in earlier
        assert set(stage.after) <= earlier, stage.name
        earlier.add(stage.name)
