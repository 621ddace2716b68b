"""Links in the manual, and mentions of its pages in the code, lead somewhere."""

import re
from collections import Counter

import pytest

from tests.docs.pages import PAGES, prose
from tools.sandbox import ROOT


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{name}-{at}" if at else name for name, count in counts.items() for at in range(count)}


def links(page):
    found = re.findall(r"\]\(([^)\s]+)", prose(page))
    return [target for target in found if not re.match(r"\w+:", target)]


def destination(page, target):
    path = target.partition("#")[0]
    return ((ROOT / page).parent / path).resolve() if path else ROOT / page


def resolves(page, target):
    path, anchor = destination(page, target), target.partition("#")[2]
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    assert [target for target in links(page) if not resolves(page, target)] == []


def test_the_readme_leads_to_every_page():
    linked = {destination("README.md", target) for target in links("README.md")}
    assert [page for page in PAGES[1:] if ROOT / page not in linked] == []


def test_pages_that_the_code_names_exist():
    folders = ("charts", "daemon", "deploy", "loader", "operator")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.is_file()]
    named = {
        (str(path.relative_to(ROOT)), target)
        for path in files
        if path.suffix != ".pyc"
        for target in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert named
    assert [each for each in named if not resolves("README.md", each[1])] == []
