"""The manual's code runs, its links resolve, and the messages that it quotes exist."""

import ast
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

import lightning_mcdu

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
SETUP_LINK = "first-run.md#setup"


def find_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def find_line_labels(findings):
    return re.findall(r"^  (\S.*?)(?:  |$)", findings, re.MULTILINE)


def find_source_strings():
    """Yield each string of the package other than a docstring, with an ellipsis for each field of an f-string."""
    for path in (ROOT / "lightning_mcdu").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    blocks = find_code_blocks(page)
    if SETUP_LINK in page.read_text():
        blocks.insert(0, find_code_blocks(ROOT / "docs/first-run.md")[0])
    with mock.patch.dict(os.environ):  # seed_everything stores its seed there
        for block in blocks:
            exec(compile(block, page.name, "exec"), vars(module))
    if page == ROOT / "README.md":
        (expected_output,) = find_code_blocks(page, "text")
        assert find_line_labels(capsys.readouterr().out) == find_line_labels(expected_output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_has_the_test_command_of_ci():
    test_command = find_code_blocks(ROOT / "README.md", "sh")[0].splitlines()[-1]
    assert f"\n{test_command} || exit 1\n" in (ROOT / ".ci/run").read_text()


def test_quoted_messages_exist_in_the_source():
    table_rows = re.findall(r'^\| (".*?") \|', (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    messages = re.findall(r'"(.+?)"', "\n".join(table_rows))
    source_strings = "\n".join(find_source_strings())
    assert messages
    assert [message for message in messages if message not in source_strings] == []


def test_the_api_reference_has_every_public_name():
    directives = re.findall(r"^\.\. auto\w+:: (?:lightning_mcdu\.)?(\w+)$", (ROOT / "docs/api.rst").read_text(), re.M)
    assert sorted(directives) == sorted(lightning_mcdu.__all__)


@pytest.mark.parametrize(
    "name", ["MCDropoutUncertaintyCallback", "estimate_uncertainty", "sample_passes", "fit_temperature"]
)
def test_the_api_reference_has_every_keyword(name):
    """A docstring may refer to the callback or to ``estimate_uncertainty`` for the keywords that it shares."""
    interface = getattr(lightning_mcdu, name)
    shared_interfaces = (lightning_mcdu.MCDropoutUncertaintyCallback, lightning_mcdu.estimate_uncertainty)
    reference = "".join(documented.__doc__ for documented in (interface, *shared_interfaces))
    keywords = inspect.signature(interface).parameters
    assert [keyword for keyword in keywords if f" {keyword}: " not in reference] == []
