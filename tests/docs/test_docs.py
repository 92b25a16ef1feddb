"""The docs' code runs, their links and quoted messages are real, and the reference leaves out no name or option."""

import ast
import inspect
import os
import re
import subprocess
import sys
import tomllib

import click
import pytest

import cellfeed
from cellfeed._cli import cellfeed as command
from cellfeed_proto import limits
from cellfeed_proto.findings import ADVICE, REFUSALS
from cellfeed_server.config.settings import Config
from cellfeed_server.service.metrics import COUNTERS, GAUGES
from tests.support import ROOT, Server

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


# test_tutorial.py and test_recipes.py follow their own pages.
WITH_PYTHON = [page for page in PAGES if blocks(page, "python") and page.stem not in ("tutorial", "recipes")]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_a_pages_python_runs(lab, tmp_path, page):
    for name in ("data", "sequences.h5"):
        (tmp_path / name).symlink_to(lab.folder / name)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")).replace("127.0.0.1:50051", lab.address))
    result = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={**os.environ, "ACCELERATE_USE_CPU": "1"},
    )
    assert result.returncode == 0, result.stderr[-3000:]


def test_the_readmes_serve_line_serves(lab):
    (line,) = re.findall(r"^\S*cellfeed serve (\S+)", PAGES[0].read_text(), re.M)
    with Server(lab.folder / line) as server:
        assert cellfeed.connect(server.address).describe()["n_cells"] == 1500


def test_config_examples_are_valid():
    examples = [block for page in PAGES for block in blocks(page, "toml")]
    assert examples and all(Config.model_validate(tomllib.loads(block)) for block in examples)


def test_every_name_option_metric_and_limit_is_documented():
    reference, everything = (ROOT / "docs/reference.md").read_text(), "".join(page.read_text() for page in PAGES)
    names = [*cellfeed.__all__, *inspect.signature(cellfeed.RemoteDataset).parameters]
    names += [name for name in vars(cellfeed.RemoteDataset) if not name.startswith("_")]
    context = click.Context(command)
    for name in command.list_commands(context):
        names.append(f"cellfeed {name}")
        flags = [
            flag
            for option in command.get_command(context, name).params
            if not getattr(option, "hidden", True)
            for flag in option.opts
        ]
        assert [flag for flag in flags if flag not in everything] == []
    assert [name for name in names if name not in reference] == []
    stated = [
        f"{value:,}"
        for value in (limits.FILTER_CHARS, limits.GENES, limits.ROWS, limits.BATCH_SIZE, limits.WINDOW, limits.STREAMS)
    ]
    assert [word for word in (*COUNTERS, *GAUGES, *stated) if word not in everything] == []


def test_the_table_of_findings_has_each_code_with_its_severity():
    rows = re.findall(r"^\| `(\w+)` \| (Refusal|Advice) \|", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(rows) == sorted([*((code, "Refusal") for code in REFUSALS), *((code, "Advice") for code in ADVICE)])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_troubleshooting_quotes_real_messages():
    files = [file for package in ("client", "server", "proto") for file in (ROOT / package).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    parts = [part.strip() for message in quoted for part in message.split("...")]
    assert parts and [part for part in parts if part not in texts] == []
