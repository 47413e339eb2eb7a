"""The package's shape: each part imports only from those before it, and never in a circle."""

import ast
import graphlib

from tests.support import ROOT

PACKAGE = ROOT / "onnx_sdpa_fuse"
ORDER = """version errors precisions options symbolic operators graph facts backends attention
    interface tokens report rewriting routes passes files check pipeline api cli __init__
    __main__""".split()  # noqa: SIM905


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


def imported_by(path):
    """Also within functions, and for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


MODULES = {name_of(path): set(imported_by(path)) for path in PACKAGE.rglob("*.py")}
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


def test_only_the_backend_reads_the_device_and_only_checks_use_onnxruntime():
    def parts_with(words):
        paths = (path for path in PACKAGE.rglob("*.py") if words in path.read_text("utf-8"))
        return {name_of(path).partition(".")[0] for path in paths}

    assert parts_with("options.device)") <= {"backends"}
    assert parts_with('"onnxruntime")') == {"check"}
    assert not any("onnxruntime" in imported for imported in MODULES.values())
