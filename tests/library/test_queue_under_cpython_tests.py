"""CPython's own tests of its queues, run on ours. Some distributions ship Python without them."""

import functools
import importlib
import multiprocessing
import pickle
import queue
import sys
import unittest

import pytest

import shmtensor

NOT_JOINABLE = "`task_done` and `join` are JoinableQueue's, and multiprocessing.Queue lacks them"
NO_FEEDER = "there is no feeder thread: an item that cannot be sent raises in `put`"
NEGATIVE_TIMEOUT = "multiprocessing.Queue takes a negative timeout for 0, and so does ours"
NO_SHUTDOWN = "multiprocessing.Queue has no `shutdown`"

# For each class of tests: the start of the name of each that cannot apply, and the reason.
CANNOT_APPLY = {
    "_test_multiprocessing._TestQueue": {
        "test_task_done": NOT_JOINABLE,
        "test_queue_feeder": NO_FEEDER,
    },
    "test_queue.BaseQueueTestMixin": {
        "test_queue_task_done": NOT_JOINABLE,
        "test_queue_join": NOT_JOINABLE,
        "test_negative_timeout": NEGATIVE_TIMEOUT,
        "test_shutdown": NO_SHUTDOWN,
    },
    "test_queue.BaseSimpleQueueTest": {
        "test_negative_timeout": NEGATIVE_TIMEOUT,
        "test_references": "it puts objects of a local class, which no process could unpickle",
    },
}


class Queue(shmtensor.Queue):
    """With the `maxsize` that the tests of `queue.Queue` read. They also go by the class's name."""

    def __init__(self, maxsize=0, *, client):
        super().__init__(maxsize, codec=pickle, client=client)
        self.maxsize = maxsize


def cpython_tests(name):
    module_name, class_name = name.split(".")
    try:
        module = importlib.import_module(f"test.{module_name}")
    except (ImportError, unittest.SkipTest) as error:
        pytest.skip(f"this Python lacks its own tests: {error}")
    return getattr(module, class_name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CANNOT_APPLY)
def test_cpythons_tests_pass(client, monkeypatch, tmp_path, name):
    tests = cpython_tests(name)
    ours = functools.partial(Queue, client=client)
    context = multiprocessing.get_context("fork")
    # Some tests name multiprocessing's classes, where the others take them from the test case.
    monkeypatch.setattr(multiprocessing, "Queue", ours)
    monkeypatch.setattr(multiprocessing, "JoinableQueue", ours)
    monkeypatch.chdir(tmp_path)
    attributes = {"TYPE": "processes", "Process": context.Process, "Event": context.Event}
    attributes |= {"Queue": staticmethod(ours), "type2test": staticmethod(ours), "queue": queue}
    case = type("Case", (tests, unittest.TestCase), attributes)
    names = unittest.defaultTestLoader.getTestCaseNames(case)
    applicable = [each for each in names if not each.startswith(tuple(CANNOT_APPLY[name]))]
    result = unittest.TestResult()
    try:
        unittest.TestSuite(map(case, applicable)).run(result)
    finally:
        sys.modules.pop("imported_by_an_imported_module", None)  # it would hold its queue
    assert not result.errors + result.failures, "\n".join(
        f"{test}\n{trace}" for test, trace in result.errors + result.failures
    )
    assert result.testsRun - len(result.skipped) >= 3
