"""The docs' `sh` and `python` examples run as written, and their links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PYTHON = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(text(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "KEV_MODEL": "demo", "HF_HUB_OFFLINE": "1"}
    for language, code in EXAMPLE.findall(text(page)):
        command = [*RUNNERS[language], code.replace("uv run ", "")]  # the tests are already inside `uv run`
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{code}\n{result.stderr}"


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in LINK.findall(text(page)):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings], page.name


def test_the_first_python_examples_pass_a_type_checker(tmp_path):
    examples = [code for page in (PAGES[0], ROOT / "docs" / "python.md") for code in PYTHON.findall(text(page))]
    for number, code in enumerate(examples):
        (tmp_path / f"example_{number}.py").write_text(code, encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *tmp_path.iterdir()], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout == f"Success: no issues found in {len(examples)} source files\n"
