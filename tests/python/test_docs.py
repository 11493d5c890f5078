"""The docs' code runs, their links lead somewhere, and the reference matches the package."""

import inspect
import os
import re
from pathlib import Path

import pytest
import torch.distributed as dist

import instep
from ranks import gathered, launch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def program_of(page):
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_is_a_program_for_two_ranks(page, tmp_path):
    def run(rank):
        # As torchrun does: it serves a store, and tells the ranks where.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == 0 else None
        port = gathered(store and store.port)[0]
        ending = dist.FileStore(str(tmp_path / "ending"), -1)
        dist.destroy_process_group()
        os.environ.update(RANK=str(rank), MASTER_PORT=str(port))
        os.chdir(tmp_path)
        exec(compile(program_of(page), page.name, "exec"), {"__name__": "__main__"})
        ending.set(str(rank), "")
        ending.wait(["0", "1"])

    settings = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
    launch(run, WORLD_SIZE=2, TP_SOCKET_IFNAME="lo", **settings)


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
