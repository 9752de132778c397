"""The manual stays true: its examples run, its links lead somewhere and its generated parts are current."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

import rebuild
from rebuild.packages import PACKAGES
from tests import generated
from tests.support.paths import ROOT, SBX_LOADS_PENDULUM

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *ROOT.glob("architectures/*.md")]


def examples(page):
    """Blocks marked `python` or `sh` run. Those that cannot are marked `text` or `console`.

    A `python` block that starts with a comment such as `# agent.py` is saved as that file instead.
    """
    return re.findall(r"^```(python|sh|output)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shows(block, printed):
    """A block marked `output` is what the last command printed, less `...`. Rounding errors may vary."""
    block, printed = (re.sub(r"\d\.\de-0[5-9]", "error", text) for text in (block, printed))
    return doctest.OutputChecker().check_output(
        block, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    for folder in ("examples", "architectures"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("node_modules"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CFLAGS")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for language, code in examples(page):
        if "sbx_td3.zip --trust-code" in code and not SBX_LOADS_PENDULUM:
            pytest.skip("the rest of the page needs the Python that saved the example")
        if language == "python" and (named := re.match(r"# (\w+\.py)\n", code)):
            (tmp_path / named[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", code], capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, code + done.stdout + done.stderr
        else:
            assert shows(code, done.stdout), done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in MANUAL if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_nothing_sends_users_to_a_strangers_package():
    files = [*PAGES, *ROOT.glob("rebuild/**/*.py")]
    assert [file for file in files if re.search(r"pip install ['\"]?rebuild", file.read_text())] == []


def test_the_package_cites_no_page_since_the_wheel_has_none():
    files = [file for file in ROOT.glob("rebuild/**/*.*") if "__pycache__" not in file.parts]
    assert [file for file in files if re.search(r"\w\.md\b|\b(docs|architectures)/", file.read_text())] == []


def test_the_page_on_installing_names_every_extra_for_users():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    page = (ROOT / "docs" / "start" / "install.md").read_text()
    assert {name for name in extras if f"`{name}`" not in page} == {"test", "dev"}
    assert {install.extra for install in PACKAGES.values()} - {""} == extras.keys() - {"test", "dev"}


def test_the_changelog_starts_with_this_version():
    assert (
        re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == rebuild.__version__
    )


@pytest.mark.parametrize("name, text", generated.contents().items(), ids=generated.contents())
def test_a_generated_file_is_current(name, text):
    assert (ROOT / name).read_text() == text, "Run `make generated`."
