"""Runs a test's body where the frameworks are imported.

They take seconds to import and change global state. So one fresh interpreter imports them, runs the
body of each test, and forks its ranks.
"""

import concurrent.futures
import functools
import gc
import importlib
import importlib.util
import inspect
import multiprocessing
import os
import traceback

import pytest

MISSING = [
    name
    for name in ("accelerate", "lightning", "peft", "transformers", "trl")
    if importlib.util.find_spec(name) is None
]
needs_frameworks = pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")


@functools.cache
def _interpreter():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module", autouse=True)
def no_thread_left_for_other_tests_to_fork():
    yield
    _interpreter().shutdown()
    _interpreter.cache_clear()


def with_frameworks(body):
    """The test's module has a function ``import_frameworks()``."""

    @functools.wraps(body)
    def test(**arguments):
        call_with_frameworks(body, **arguments)

    return test


def call_with_frameworks(body, **arguments):
    return _interpreter().submit(_call, body.__module__, body.__name__, arguments).result(900)


@functools.cache
def _import(module):
    os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    (found := importlib.import_module(module)).import_frameworks()
    gc.freeze()  # or each collection in a rank would copy every page
    return found


def _call(module, name, arguments):
    try:
        return inspect.unwrap(getattr(_import(module), name))(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(failure.msg) from None
    except AssertionError as failure:  # which pytest has not rewritten here
        frame, _ = list(traceback.walk_tb(failure.__traceback__))[-1]
        values = (f"{key} = {value!r:.600}" for key, value in frame.f_locals.items())
        line = traceback.extract_tb(failure.__traceback__)[-1].line
        raise AssertionError("\n".join([line, str(failure), *values])) from failure
