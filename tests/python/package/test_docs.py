"""The docs' code runs, their links lead somewhere, and the reference matches the package."""

import inspect
import re
from pathlib import Path

import pytest

import instep
from jobs import Job
from scripts import output_of

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def program_of(page):
    has_own_test = page.name in ("tutorial.md", "frameworks.md")
    return "" if has_own_test else "".join(blocks_of(page))


def test_each_script_of_the_tutorial_prints_the_same_loss_even_through_a_kill(tmp_path):
    setup, *scripts = blocks_of(TUTORIAL)
    paths = [tmp_path / f"{number}.py" for number in range(len(scripts))]
    for path, script in zip(paths, scripts, strict=True):
        path.write_text(setup + script)
    outputs = [output_of(path, size=size) for path, size in zip(paths, (1, 2, 3), strict=True)]
    crash = "if run.step == 30 and os.environ['RANK'] == '0' and KILLS: os.kill(os.getpid(), 9)"
    lines = re.sub(r"( +)optimizer.zero_grad", rf"\1{crash}\n\g<0>", paths[-1].read_text())
    header = f"import os\nos.chdir({str(tmp_path)!r})\n"
    header += "KILLS = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
    with Job(tmp_path, None) as job:
        (job.folder / "train.py").write_text(header + lines)
        job.add_host("--elastic", "--nproc-per-node=2")
        assert job.wait() == [0] and "resuming after step 30" in job.output()
    (last,) = set(re.findall(r"^final loss .*", job.output(), re.MULTILINE))
    assert {last, *(output.splitlines()[-1] for output in outputs)} == {
        re.findall(r"^final loss .*", TUTORIAL.read_text(), re.MULTILINE)[0]
    }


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
