"""The docs' figures are those that were saved, and their links lead somewhere."""

import re

import pytest
from conftest import ROOT
from write_tables import filled

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", ["README.md", "docs/measurements.md", "docs/research.md"])
def test_the_tables_are_those_of_the_saved_results(name):
    page = (ROOT / name).read_text()
    emptied = re.sub(r"^\|.*\n(?=(\|.*\n|\n|    .*\n)*<!-- end)", "", page, flags=re.MULTILINE)
    assert emptied != page and filled(emptied) == page, "run make measurements"


def test_every_link_has_its_file_and_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
