"""The build into the cache, with the real CMake and ninja, on projects that take no time."""

import errno
import fcntl
import os
import pathlib
import random
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
import types

import pytest
import torch

import instep
from instep.__main__ import main
from instep._binary import BuildError, build, cache, describe_torch, load, toolchain
from instep._binary.build import MODULE, STAMP
from instep._binary.sources import Sources
from ranks import launch, python, wait_until

IDENTITY = describe_torch.identity()

# The "compiler" is a shell script, which is given the path of the module to write.
SCRIPTED = """
cmake_minimum_required(VERSION 3.25)
project(scripted NONE)
file(MAKE_DIRECTORY "${INSTEP_OUTPUT_DIR}")
add_custom_target(_C sh "${PROJECT_SOURCE_DIR}/csrc/compile.sh" "${INSTEP_OUTPUT_DIR}/%s" VERBATIM)
"""
COMPILED = """
cmake_minimum_required(VERSION 3.25)
project(compiled CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_C MODULE WITH_SOABI csrc/module.cpp)
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${INSTEP_OUTPUT_DIR}")
"""
SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "tiny"};
PyMODINIT_FUNC PyInit__C() { return PyModuleDef_Init(&definition); }
"""


class Site:
    """An installed package, a cache and a temporary folder, all with a space in their paths."""

    def __init__(self, root):
        self.root = root
        self.package, self.cache, self.temporary = root / "instep", root / "cache", root / "tmp"
        self.sources = self.package / "_sources"
        (self.sources / "csrc").mkdir(parents=True)
        self.temporary.mkdir()
        (root / "runs").touch()
        self.compile_with('echo whole > "$1"')

    def compile_with(self, script):
        (self.sources / "CMakeLists.txt").write_text(SCRIPTED % MODULE)
        script = f'cd "{self.root}"\necho run >> runs\n{script}\n'
        (self.sources / "csrc" / "compile.sh").write_text(script)

    def runs(self):
        return len((self.root / "runs").read_text().split())

    def entry(self, identity=IDENTITY):
        return cache.Entry(Sources.of(self.package), identity)

    def build(self, again=False):
        self.entry().fill("facts", "a test asked", again)
        return self.entry().module.read_text()

    def failure(self):
        with pytest.raises(BuildError) as caught:
            self.build()
        assert not self.entry().is_built()
        return str(caught.value)


# For a scripted compiler that must still be at work when something else happens.
UNTIL_GO = "for _ in $(seq 6000); do [ -e go ] && break; sleep 0.01; done"


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path / "a site")
    monkeypatch.setenv("INSTEP_CACHE", str(site.cache))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(site.temporary))
    monkeypatch.setattr(load, "PACKAGE", site.package)
    yield site
    (site.root / "go").touch()


def keep_stderr(site, rank):
    sys.stderr = (site.root / f"stderr{rank}").open("w")


def until_waiting(count):
    """A line of script: waits until so many processes have said that they are waiting."""
    waiting = f"[ $(cat stderr* | grep -c 'waiting for process') = {count} ]"
    return f"for _ in $(seq 6000); do {waiting} && break; sleep 0.01; done"


def test_a_build_is_announced_done_once_and_tidied_away(site, capsys):
    assert site.build() == site.build() == "whole\n"
    assert site.runs() == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("a test asked. Compiling it once") == 1
    assert "compiled 1 of 1" in err
    assert not list(site.temporary.iterdir())


@pytest.mark.parametrize("level", [0, 1, 2], ids=["cache", "entry", "module"])
def test_a_cache_that_another_user_could_change_is_refused(site, level):
    umask = os.umask(0)
    try:
        site.build()
    finally:
        os.umask(umask)
    entry = site.entry()
    entry.require_trusted()
    path = [site.cache, entry.module.parent, entry.module][level]
    mode = path.stat().st_mode
    path.chmod(0o777)
    with pytest.raises(BuildError, match="any user can write to it"):
        entry.require_trusted()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
        with pytest.raises(BuildError, match="belongs to another user"):
            entry.require_trusted()


def test_a_build_leaves_another_hosts_scratch_folder_alone(site, monkeypatch):
    site.compile_with('echo "$1" > "$1"')
    output = pathlib.Path(site.build().strip())
    theirs = site.temporary / output.relative_to(site.temporary).parts[0]
    for host, survives in (("another host", True), (socket.gethostname(), False)):
        theirs.mkdir(exist_ok=True)
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        site.build(again=True)
        assert theirs.exists() == survives


def test_a_log_gets_a_few_lines_of_progress_and_a_terminal_all(capsys, monkeypatch):
    def shown():
        for done in range(1, 79):
            cache.show_steps(done, 78)
        return capsys.readouterr().err

    assert shown().count("\n") == 5
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert shown().count("\r") == 77


def test_a_build_needs_no_stderr(site, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert site.build() == "whole\n"


@pytest.mark.parametrize("file_system", ["with locks", "without locks"])
def test_ranks_that_start_at_once_share_one_build(site, monkeypatch, file_system):
    def flock(file, operation, real=fcntl.flock):
        if os.readlink(f"/proc/self/fd/{file}").startswith(str(site.cache)):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, operation)

    def run(rank):
        keep_stderr(site, rank)
        return site.build()

    if file_system == "without locks":
        monkeypatch.setattr(fcntl, "flock", flock)
    site.compile_with(f'echo half > "$1"; {until_waiting(6)}; echo whole > "$1"')
    assert launch(run, 7) == ["whole\n"] * 7
    assert site.runs() == 1


def test_ranks_share_a_failure_and_a_later_start_tries_again(site):
    def run(rank):
        keep_stderr(site, rank)
        return site.failure()

    fail = f"{until_waiting(3)}; echo 'a.cpp:1: error: no luck'; exit 1"
    site.compile_with(f'[ -e mended ] || {{ {fail}; }}; echo whole > "$1"')
    (message,) = set(launch(run, 4))
    assert "a.cpp:1: error: no luck" in message
    assert "no luck" in pathlib.Path(message.partition("output is in ")[2]).read_text()
    assert site.runs() == 1
    (site.root / "mended").touch()
    assert site.build() == "whole\n"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_waiter_takes_over_from_a_builder_that_is_killed(site, ending):
    # The first compiler outlives its builder, and must not disturb the second.
    first = f'touch begun; echo half > "$1"; {until_waiting(1)}; '
    first += f'kill -{ending.value} $(cat builder); {UNTIL_GO}; echo stale > "$1"'
    site.compile_with(f'if [ -e begun ]; then echo whole > "$1"; else {first}; fi')

    def run(rank):
        keep_stderr(site, rank)
        if rank == 1:
            wait_until((site.root / "begun").exists)
            return site.build()
        (site.root / "builder").write_text(str(os.getpid()))
        with pytest.raises(KeyboardInterrupt):
            site.build()

    assert launch(run, 2, dying=[0])[1] == "whole\n"
    assert site.runs() == 2
    assert not list(site.temporary.glob("instep-*"))


def test_a_waiter_gives_up_on_a_builder_that_is_suspended(site):
    site.compile_with(f"kill -STOP $(cat builder); touch stopped; {UNTIL_GO}")

    def run(rank):
        if rank == 0:
            (site.root / "builder").write_text(str(os.getpid()))
            site.build()
        wait_until((site.root / "stopped").exists)
        build.LONGEST_SILENCE = 0.1
        return site.failure()

    message = launch(run, 2, dying=[0])[1]
    assert f"process {(site.root / 'builder').read_text()} on " in message
    assert "has made no progress" in message


def test_a_compiler_that_hangs_is_stopped(site, monkeypatch):
    monkeypatch.setattr(build, "LONGEST_SILENCE", 0.3)
    site.compile_with(UNTIL_GO)
    assert "made no progress for 0.3 s, and was stopped" in site.failure()


def test_python_started_by_the_build_does_not_wait_for_it(site, monkeypatch):
    site.compile_with(f'echo "${build.INSIDE}" > "$1"')
    monkeypatch.setenv(build.INSIDE, site.build().strip())
    with pytest.raises(BuildError, match="part of instep's own build"):
        site.build(again=True)
    assert site.entry().module.read_text() == "1\n"


def test_building_again_replaces_the_module_only_if_it_succeeds(site):
    site.compile_with('[ -e broken ] && exit 1; wc -l < runs > "$1"')
    assert site.build() == "1\n"
    with site.entry().module.open() as in_use:
        assert site.build(again=True) == "2\n"
        assert in_use.read() == "1\n"
    (site.root / "broken").touch()
    with pytest.raises(BuildError):
        site.build(again=True)
    assert site.build() == "2\n"


@pytest.mark.parametrize(
    ("output", "advice"),
    [
        (r"a.h:3: error: \377 was not declared", "a compiler that has C++20"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
        ("a.cpp:9: fatal error: error writing to a.s: No space left on device", "TMPDIR"),
    ],
)
def test_a_failed_compile_is_quoted_from_its_first_error(site, output, advice):
    site.compile_with(f"seq 100; printf '{output}\\n'; seq 100; exit 1")
    message = site.failure()
    assert message.splitlines()[1].endswith(output[-16:])
    assert advice in message
    assert len(message.splitlines()) < 15


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("PATH", "/nowhere", "no C++ compiler: none of c++, g++, clang++ is on PATH"),
        ("CXX", "nothing++ -O1", "CXX is 'nothing++ -O1', which is not a program"),
        ("MAX_JOBS", "0", "MAX_JOBS is '0'"),
        ("MAX_JOBS", "many", "MAX_JOBS is 'many'"),
    ],
)
def test_a_bad_toolchain_is_named_at_once(site, monkeypatch, capsys, variable, value, words):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    assert words in site.failure()
    assert "Compiling" not in capsys.readouterr().err


def test_missing_headers_and_programs_are_named(site, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(site.root))
    assert "Python's headers are not installed" in site.failure()
    (site.root / "Python.h").touch()
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setitem(sys.modules, "cmake", None)
    assert f"{sys.executable} -m pip install cmake" in site.failure()


@pytest.mark.parametrize(("limit", "jobs"), [(1 << 20, 1), (3 << 30, 2), ("max", 64)])
def test_no_more_compilers_run_than_fit_in_memory(site, monkeypatch, limit, jobs):
    (site.root / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(toolchain, "_MEMORY_LIMITS", [site.root / "absent", site.root / "limit"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    assert toolchain.Toolchain.find().jobs == jobs


def test_a_read_only_cache_serves_what_it_has_and_explains_the_rest(monkeypatch):
    def run(rank):
        if os.getuid() == 0:  # who may write anywhere
            os.seteuid(65534)
        try:
            assert site.entry().is_built() and site.entry().module.read_text() == "whole\n"
            with pytest.raises(BuildError, match=r"(?s)cannot write to its cache.*INSTEP_CACHE"):
                site.entry(["9.9", ""]).fill("facts", "a test asked")
        finally:
            os.seteuid(os.getuid())

    with tempfile.TemporaryDirectory() as folder:  # others cannot reach pytest's
        os.chmod(folder, 0o755)
        site = Site(pathlib.Path(folder))
        monkeypatch.setenv("INSTEP_CACHE", str(site.cache))
        site.build()
        site.cache.chmod(0o555)
        launch(run, 1)


def test_a_cache_that_fills_up_is_left_without_half_a_module(site, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    assert "cannot write to its cache: [Errno 28] No space left" in site.failure()
    assert {path.name for path in site.cache.glob("*/*")} == {"lock", "build.log"}


def test_having_no_temporary_folder_is_not_blamed_on_the_cache(site, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [str(site.root / "absent")])
    assert "Set TMPDIR" in site.failure()


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for variable, value, expected in [
        ("HOME", "/home/me", "/home/me/.cache/instep"),
        ("XDG_CACHE_HOME", "relative", "/home/me/.cache/instep"),
        ("XDG_CACHE_HOME", "/xdg", "/xdg/instep"),
        ("INSTEP_CACHE", "~/mine", "/home/me/mine"),
        ("INSTEP_CACHE", "here", tmp_path / "here"),
    ]:
        if variable == "HOME":
            monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
            monkeypatch.delenv("INSTEP_CACHE", raising=False)
        monkeypatch.setenv(variable, value)
        assert cache.cache_folder() == pathlib.Path(expected)


def test_modules_share_a_place_exactly_when_they_share_their_inputs(site, monkeypatch):
    choose, places = random.Random(0).choice, {}
    for _ in range(300):
        identity = choose(["2.13.0", "2.13.0+cpu"]), choose(["cuda=None", "cuda=13.0"])
        texts, library = (choose(["", "x"]), choose(["", "x"])), choose(["2.28", "2.36"])
        for name, text in zip(["a.h", "b.h"], texts, strict=True):
            (site.sources / "csrc" / name).write_text(text)
        (site.sources / "csrc" / choose([".a.h.swp", "a.h~"])).write_text(choose("abc"))
        monkeypatch.setattr(os, "confstr", lambda _, library=library: library)
        place = site.entry(identity).module
        assert places.setdefault((identity, texts, library), place) == place
    assert len(set(places.values())) == len(places) == 32


def test_the_installed_module_is_used_only_if_it_suits(site, monkeypatch, capsys):
    def loaded(again=False):
        sys.modules.pop("instep._C", None)
        module = load.load(again)
        assert module.__doc__ == "tiny" and sys.modules["instep._C"] is module
        return pathlib.Path(module.__file__).parent

    monkeypatch.delitem(sys.modules, "instep._C")
    (site.sources / "CMakeLists.txt").write_text(COMPILED)
    (site.sources / "csrc" / "module.cpp").write_text(SOURCE)
    cached = loaded()
    assert cached.parent == site.cache
    assert f"no compiled module for torch {torch.__version__} yet" in capsys.readouterr().err

    (site.package / MODULE).write_text("made on a system that this one cannot follow")
    (site.package / STAMP).write_text("\n".join(IDENTITY))
    assert loaded() == cached
    shutil.copy(cached / MODULE, site.package)
    for stamp, folder in [
        (["2.0.0", IDENTITY[1]], cached),
        ([IDENTITY[0], "another variant"], cached),
        ([], cached),
        (IDENTITY, site.package),
    ]:
        (site.package / STAMP).write_text("".join(f"{line}\n" for line in stamp))
        assert loaded() == folder
    assert capsys.readouterr().err == ""


def test_a_module_that_cannot_be_had_is_an_import_error_with_a_cure(site, monkeypatch):
    monkeypatch.delitem(sys.modules, "instep._C")
    with pytest.raises(ImportError, match=r"(?s)does not load.*instep build --force"):
        load.load()
    shutil.rmtree(site.sources)
    with pytest.raises(ImportError, match=r"(?s)sources are missing.*Install it again"):
        load.load()
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, and this is 2\.9\.1"):
        load.load()


def test_the_package_survives_a_change_of_torch(site):
    """The whole way, but with a compiler that has the real module ready."""
    ignored = shutil.ignore_patterns("*.so", "_sources")
    shutil.copytree(instep.__path__[0], site.package, ignore=ignored, dirs_exist_ok=True)
    (site.package / MODULE).write_text("for another torch")
    (site.package / STAMP).write_text("2.0.0\nvariant\n")
    site.compile_with(f'cp "{instep._C.__file__}" "$1"')

    code = "import instep, torch; print(instep.compute_bucket_assignment_by_size(%s, [4])[0])"
    first = python("-c", code % "[torch.ones(1)] * 2", PYTHONPATH=str(site.root))
    assert first.stdout == "[[0], [1]]\n", first.stderr
    assert f"is for torch 2.0.0, and this is {torch.__version__}" in first.stderr


def test_instep_build_says_where_the_module_is_or_why_there_is_none(site, monkeypatch, capsys):
    def command(*arguments):
        sys.modules.pop("instep._C", None)
        return main(["build", *arguments]), "".join(capsys.readouterr())

    monkeypatch.delitem(sys.modules, "instep._C")
    monkeypatch.setattr(load, "_open", lambda path: types.SimpleNamespace(__file__=str(path)))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "nothing++")
        status, text = command()
    assert status == 1
    assert text.startswith(f"instep must be compiled for torch {IDENTITY[0]}, but there is no C++")

    done = f"instep is built for torch {IDENTITY[0]}: {site.entry().module}\n"
    for arguments, runs in [([], 1), ([], 1), (["--force"], 2)]:
        status, text = command(*arguments)
        assert (status, site.runs()) == (0, runs) and text.startswith(done)

    (site.package / MODULE).touch()
    (site.package / STAMP).write_text("\n".join(IDENTITY))
    assert command() == (0, f"instep is built for torch {IDENTITY[0]}: {site.package / MODULE}\n")
    status, text = command("--force")
    assert (status, site.runs()) == (1, 2) and "reinstall" in text
