"""Looks at a dependency as it is installed, in a process that no test has patched."""

import ast
import importlib
import inspect
import multiprocessing
import os
import pkgutil
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache, wraps


def parameters(name):
    """Returns the names of the parameters of `module:function`, joined by spaces, or else why there are none."""
    try:
        return " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
    except (ImportError, AttributeError) as error:
        return f"missing: {error}"


def changed_signatures(expected):
    """Returns the parameters of those functions, of a table from name to parameters, that have others now."""
    found = {name: parameters(name) for name in expected}
    return {name: found[name] for name in expected if found[name] != expected[name]}


def source(name):
    return inspect.getsource(pkgutil.resolve_name(name))


def calls(module, function):
    """Returns whether the module's source calls a function or method of that name. If not, to patch it does nothing."""
    called = (node.func for node in ast.walk(ast.parse(source(module))) if isinstance(node, ast.Call))
    return any(ast.unparse(each).rpartition(".")[2] == function for each in called)


def isolated(test):
    """Runs a test in a process of its own, in which it may patch for good.

    The tests of a file are forked from one new interpreter, which first calls the file's `preload()`.
    """

    @wraps(test)
    def run():
        failure = _interpreter(test.__module__).submit(_run_forked, test.__module__, test.__name__).result(240)
        assert not failure, failure

    return run


@cache
def _interpreter(module):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload, (module,))


def stop_interpreter(module):
    """Frees the memory of the interpreter that a file's tests have shared."""
    _interpreter(module).shutdown()
    _interpreter.cache_clear()


def _preload(module):
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", OMP_NUM_THREADS="1", VLLM_NO_USAGE_STATS="1")
    importlib.import_module(module).preload()


def _run_forked(module, test):
    context = multiprocessing.get_context("fork")
    results, reporter = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(getattr(importlib.import_module(module), test), reporter))
    child.start()
    reporter.close()
    failure = results.recv()
    child.join()
    return failure


def _report(test, reporter):
    try:
        test.__wrapped__()
        reporter.send(None)
    except BaseException:
        reporter.send(traceback.format_exc())
