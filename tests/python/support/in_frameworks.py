"""Runs a test's body where the frameworks are imported.

They take seconds to import and change global state. So one fresh interpreter imports them, runs the
body of each test, and forks its ranks.
"""

import contextlib
import functools
import gc
import importlib
import importlib.util
import inspect
import multiprocessing
import os
import traceback

import pytest

import forks

MISSING = [
    name
    for name in ("accelerate", "lightning", "peft", "transformers", "trl")
    if importlib.util.find_spec(name) is None
]
needs_frameworks = pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")
_DEADLINE_SECONDS = 900


@functools.cache
def _interpreter():
    """Not a pool, whose threads would make it unsafe for other tests to fork."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def shut_down():
    if _interpreter.cache_info().currsize:
        process, pipe = _interpreter()
        process.kill()
        process.join()
        pipe.close()
        _interpreter.cache_clear()


def with_frameworks(body):
    """The test's module has a function ``import_frameworks()``."""

    @functools.wraps(body)
    def test(**arguments):
        call_with_frameworks(body, **arguments)

    return test


def call_with_frameworks(body, **arguments):
    _, pipe = _interpreter()
    try:
        pipe.send((body.__module__, body.__name__, arguments))
        assert pipe.poll(_DEADLINE_SECONDS), "the test is still running"
        problem, value = pipe.recv()
    except BaseException:
        shut_down()
        raise
    if problem:
        pytest.fail(problem, pytrace=False)
    return value


def _serve(pipe):
    os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    with contextlib.suppress(EOFError):
        while True:
            request = pipe.recv()
            try:
                outcome = None, _call(*request)
            except (Exception, pytest.fail.Exception):
                outcome = traceback.format_exc(), None
            pipe.send(outcome)


@functools.cache
def _import(module):
    gc.disable()
    (found := importlib.import_module(module)).import_frameworks()
    forks.prepare()
    gc.enable()
    return found


def _call(module, name, arguments):
    try:
        return inspect.unwrap(getattr(_import(module), name))(**arguments)
    except AssertionError as failure:  # which pytest has not rewritten here
        frame, _ = list(traceback.walk_tb(failure.__traceback__))[-1]
        values = (f"{key} = {value!r:.600}" for key, value in frame.f_locals.items())
        line = traceback.extract_tb(failure.__traceback__)[-1].line
        raise AssertionError("\n".join([line, str(failure), *values])) from failure
