"""Every Python block of the manual runs, and every link in it leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import rnnprims as rp
from rnnprims.conf.target import INSTRUCTION_SETS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_of(page), "utf-8")
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_of_a_page_escapes_being_run(page):
    """Under another label, or indented. The one session is the example of `help(rnnprims)`."""
    blocks = re.findall(r"^( *```\w*)\n(.*?)^ *```", page.read_text("utf-8"), re.S | re.M)
    for label, text in blocks:
        if label == "```pycon":
            assert text in rp.__doc__
        elif label != "```python":
            assert label.strip(" `") in ("text", "sh", "console", "bat", "dockerfile")


def test_the_architecture_page_has_the_tiles_of_each_instruction_set():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    for name, target in INSTRUCTION_SETS.items():
        tiles = " ".join(f"{mr}x{16 * nr}" for mr, nr in enumerate(target.tiles, start=1))
        assert f"| `{name.partition('_')[0]}` | {8 * target.vector_bytes} bits | {tiles} |" in page


@pytest.mark.parametrize("name", ["architecture.md", "architecture.svg", "call.svg"])
def test_the_files_that_the_architecture_names_exist(name):
    paths = [
        path.as_posix()
        for folder in ("rnnprims", "tests")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"[\w/]+\.py\b", (ROOT / "docs" / name).read_text("utf-8"))
    assert named
    assert [file for file in named if not any(path.endswith(f"/{file}") for path in paths)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*/pytest.*$", PAGES[0].read_text("utf-8"), re.M)
    assert command in (ROOT / ".ci/run").read_text("utf-8")
