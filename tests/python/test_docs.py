"""Runs what the README and the manual show. tests/install.sh and tests/two-hosts.sh run the commands left out here."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvferry
from ranks import COMMAND

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    # Doctor's status 1 is this host's fault.
    assert result.returncode == 0 or (result.returncode == 1 and "doctor" in command and result.stdout), result
    return result.stdout


@pages_with("python")
def test_a_pages_python_is_one_program(page, tmp_path):
    (tmp_path / "page.py").write_text(program := "".join(blocks(page, "python")))
    printed = run(tmp_path, sys.executable, *(["-m", "pytest"] if "def test_" in program else []), "page.py")
    for line in re.findall(r"# prints: (.*)", program):
        assert line in printed.splitlines()


@pytest.mark.parametrize("page", ["README.md", "docs/command.md"])
def test_commands_for_one_host_succeed(page, tmp_path):
    lines = re.findall(r"^(?:kvferry|cargo run --release --) ([^#\n]*)", "".join(blocks(ROOT / page, "sh")), re.M)
    assert lines
    for line in (line for line in lines if "--secret-file" not in line):
        run(tmp_path, COMMAND, *line.split(), *(["--requests=1"] if line.startswith("bench") else []))


@pages_with("console")
def test_the_command_prints_what_is_shown(page, tmp_path):
    for block in blocks(page, "console"):
        line, *shown = block.removeprefix("$ kvferry ").splitlines()
        assert [printed.rstrip() for printed in run(tmp_path, COMMAND, *line.split()).splitlines()] == shown


@pages_with("json")
def test_json_parses_and_a_layout_opens(page):
    for block in blocks(page, "json"):
        if "tensors" in json.loads(block):
            kvferry.Layout.from_json(block)


@pages_with("toml")
def test_a_preset_moves(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "preset.toml").write_text(block)
        run(tmp_path, COMMAND, "check", "--model", "preset.toml", "tp=2")


def test_troubleshooting_quotes_messages_that_the_code_has():
    files = [*ROOT.glob("src/**/*.rs"), *ROOT.glob("ffi/python/**/*.py")]
    source = re.sub(r"\\\n\s*", "", "".join(file.read_text() for file in files))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert cells
    assert [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell) if quote not in source] == []


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
