"""The docs' code runs, their links lead somewhere, and the reference matches the package."""

import inspect
import re
from pathlib import Path

import pytest

import instep
from scripts import output_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def program_of(page):
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_is_a_program(page, tmp_path):
    (tmp_path / "page.py").write_text(f"{program_of(page)}print('the end')\n")
    size = 4 if "program for four ranks" in page.read_text() else 2
    assert output_of(tmp_path / "page.py", size=size).endswith("the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[(\w+\.md)\]", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@pytest.mark.parametrize("name", instep.__all__)
def test_the_reference_has_each_public_name_with_its_arguments(name):
    reference = (ROOT / "docs" / "api.md").read_text()
    value = getattr(instep, name)
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        assert {name, *getattr(value, "__all__", ())} <= set(re.findall(r"`(\w+)`", reference))
        return
    (arguments,) = re.findall(rf"`{name}\((.*?)\)`", reference, re.DOTALL)
    listed = [word.strip("* \n").partition("=")[0] for word in arguments.split(",") if word]
    assert listed == list(inspect.signature(value).parameters)
