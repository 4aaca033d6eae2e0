"""Every Python example in the README and the manual runs, in order, with one namespace per page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if EXAMPLE.search(page.read_text("utf-8"))]
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = PAGES[name].read_text("utf-8"), {"__name__": __name__}
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count(
            "\n", 0, example.start(1)
        )  # so that a traceback gives the page's line
        exec(compile(lines_before + example[1], str(PAGES[name]), "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", EXAMPLE.sub("", PAGES[name].read_text("utf-8")))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
