"""The reference part of the manual covers everything that is public."""

import pkgutil
import re

import pytest

import archiver
from tests.helpers import ROOT
from tests.release import public_api
from tests.release.test_docs import BLOCK, anchors

pytestmark = pytest.mark.quick


def test_every_public_name_is_in_the_api_reference():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)$", pages, re.M)]
    listed += public_api.modules()  # Their names are checked one by one.
    missing = [name for name, value in public_api.names() if not any(value is v for v in listed)]
    assert missing == [], "Add a line `::: NAME` to a page in docs/api."


def test_the_page_of_errors_has_each_class_with_its_bases():
    page = (ROOT / "docs/errors.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*?)\|", page, re.M))
    classes = {
        cls.__name__: cls
        for _, cls in public_api.names()
        if isinstance(cls, type) and issubclass(cls, Exception) and cls is not archiver.ArchiveError
    }
    assert rows.keys() == classes.keys()
    for name, cls in classes.items():
        if not issubclass(cls, Warning):
            bases = [base.__name__ for base in cls.__bases__ if base is not archiver.ArchiveError]
            assert re.findall(r"(\w+)`", rows[name]) == bases, name


def test_no_page_repeats_a_heading():
    """GitHub and MkDocs give a repeated heading different anchors, so no link could suit both."""
    for page in ROOT.glob("docs/**/*.md"):
        headings = re.findall(r"^#+ ", BLOCK.sub("", page.read_text("utf-8")), re.M)
        assert len(anchors(page)) == len(headings), page
