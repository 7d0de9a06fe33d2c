"""The manual's examples run, here or in their area's tests, and its links lead somewhere."""

import re

import pytest

from tests.support.manual import python_blocks
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_ELSEWHERE = {
    "existing-stack.md": "export/metrics/test_metrics_manual.py",
    "frameworks.md": "integrations",
    "model.md": "hooks/test_describe.py",
    "tutorial.md": "project/test_tutorial.py",
}
EXAMPLES = [
    (page, code)
    for page in PAGES
    if page.name not in RUN_ELSEWHERE
    for code in python_blocks(page.read_text())
]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page.name for page, _ in EXAMPLES])
def test_example_runs(jobs, page, code):
    jobs.run(code)
    assert list((jobs.directory / "traces").rglob("*.jsonl"))


@pytest.mark.parametrize(("page", "tests"), RUN_ELSEWHERE.items())
def test_other_examples_have_a_test(page, tests):
    place = ROOT / "tests" / tests
    assert any(page in path.read_text() for path in ([place] if place.is_file() else place.glob("*.py")))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_readme_lists_every_page():
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in PAGES[0].read_text()] == []
