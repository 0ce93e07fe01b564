"""The docs agree with the code and with each other."""

import re

import pytest

from docs.generate_reference import render_pages
from tests.support.paths import DOCS, ROOT
from zerobit import Model
from zerobit_service import Catalog

PAGES = sorted([*DOCS.glob("*.md"), *ROOT.glob("*.md"), *(ROOT / "benchmarks").glob("*.md")])


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_reference_pages_are_up_to_date():
    for file_name, page in render_pages().items():
        assert (DOCS / file_name).read_text() == page, "Run ./run python docs/generate_reference.py"


@pytest.mark.parametrize("cls", [Model, Catalog])
def test_reference_lists_every_public_method(cls):
    page = (DOCS / "python-reference.md").read_text()
    names = [name for name in dir(cls) if not name.startswith("_") and callable(getattr(cls, name))]
    assert len(names) > 10
    assert [name for name in names if f"{cls.__name__}.{name}(" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    broken_links = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken_links.append(f"{target}#{anchor}")
    assert broken_links == []
