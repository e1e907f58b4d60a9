"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.helpers import ROOT, python_blocks, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ["using", "sampling", "scale", "loading", "graphs", "resuming", "integrations"]
RUNNABLE += ["trainers", "curating", "images"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_the_examples_run(page, tmp_path):
    run_python("-c", "\n".join(python_blocks(page)), cwd=tmp_path)
    assert list(tmp_path.glob("*.replay/state"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
