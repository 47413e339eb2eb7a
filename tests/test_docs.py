"""The manual's examples run, print what it says they print, and its links lead somewhere."""

import re
import shlex
import shutil

import onnx_ir as ir
import pytest

from benchmarks import tables
from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.rewriting.proposal import commit
from onnx_sdpa_fuse.rewriting.rules import rule_pass
from tests.support import MODELS, ROOT, parse

PAGES = [ROOT / "README.md", ROOT / "rules" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def examples(language):
    for page in PAGES:
        blocks = re.findall(rf"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)
        for number, code in enumerate(blocks, 1):
            marks = [pytest.mark.torch] if "import torch" in code else []
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(MODELS, tmp_path / "models")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", list(examples("python")))
def test_python_example_passes_its_assertions(code, in_a_clone):
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("transcript", list(examples("console")))
def test_command_prints_what_is_shown(transcript, in_a_clone, capsys):
    command, shown = transcript.split("\n", 1)
    assert main(shlex.split(command.removeprefix("$ onnx-fuse-sdpa"))) == 0
    pattern = ".*".join(map(re.escape, shown.split("...\n")))
    assert re.fullmatch(pattern, capsys.readouterr().out, re.DOTALL)


def test_the_worked_example_of_a_rule_makes_its_rewrite():
    page = read(ROOT / "docs/architecture.md").partition("## Add a rule")[2]
    form, code = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[:2]
    exec(code, module := {})
    for text, expected in ((form, "Softsign"), (form.replace("{1}>", "{2}>"), "Div")):
        model = ir.from_proto(parse(text))
        analyses = analyses_of(model)
        commit(analyses, rule_pass(module["RULES"])(analyses))
        assert model.graph[-1].op_type == expected


@pytest.mark.parametrize("page", tables.TABLES)
def test_tables_are_those_of_the_committed_results(page):
    for table in tables.TABLES[page]:
        assert table() in read(ROOT / "docs" / page)


def test_the_chart_shows_the_committed_results():
    texts = re.findall(r">([^<>]+)</text>", read(ROOT / "docs/speed.svg"))
    shares = [
        each for group in (tables.UNTUNED, tables.TUNED) for each in tables.ratios(group).values()
    ]
    assert [each for each in texts if re.fullmatch(r"\d\.\d\d", each)] == [
        f"{e:.2f}" for e in shares
    ]


def test_every_flag_is_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", read(ROOT / "docs/usage.md"), re.MULTILINE))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors
