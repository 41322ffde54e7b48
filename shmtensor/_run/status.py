"""Interning a model for `run`, and saying how that went: to the program, and to the daemon.

A *fall-back* is a model that stays private although we tried to share it. It is counted, and is a
warning or, under `--require`, an error.

Once a model has been noted, a thread looks after this process for as long as it lives. It lets go
of overwritten entries, measures the weights again, and repeats its report to a new daemon.
"""

import atexit
import contextlib
import gc
import itertools
import logging
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self

from torch.nn import Module

from shmtensor._frameworks.torch import reducers
from shmtensor._hf import patching
from shmtensor._models import interning
from shmtensor._models.interning import report
from shmtensor._os import unpatched
from shmtensor._os.threads import start_thread
from shmtensor._run import daemons, families
from shmtensor._run.options import OPTIONS
from shmtensor._run.surveying import WeightSurvey
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.waiters import InThread, finish
from shmtensor._wire.weight_reports import MAX_REASONS, ReportWeights
from shmtensor.errors import DaemonUnavailableError, InvalidRequestError, ShmTensorError

_INTERVAL = 1.0  # seconds between the thread's rounds
_RESTS_PER_SURVEY = 200  # so that measuring takes at most 0.5% of a core
_MAX_REASON = 1000  # characters


class Failure(NamedTuple):
    """Why a model could not be shared."""

    reason: str
    kind: type[ShmTensorError]

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, ShmTensorError):
            return cls(str(error), type(error))
        return cls(repr(error), ShmTensorError)


class _Figures(NamedTuple):
    shared_bytes: int = 0
    private_bytes: int = 0
    reasons: tuple[tuple[str, int], ...] = ()


def intern(model: Module) -> None:
    """Share a model, or else fall back."""
    try:
        failure = _move(model)
    except Exception as error:
        failure = Failure.of(error)
    if failure and not is_shared(model):
        fall_back(model, type(model).__name__, failure)
    else:
        note(model, failure.reason if failure else "changed since it was shared")
        _reporter.report_now()


def _move(model: Module) -> Failure | None:
    """Intern the model. Returns the main reason for any bytes that stay private."""
    interning.let_go_if_overwritten()
    if not WeightSurvey([model]).count().unwanted_bytes:  # weights in a mapped file need no daemon
        return None
    connection = daemons.client().connection
    with _reporter.in_torch:
        reasons = interning.intern(connection, model, on_gpus=OPTIONS.gpu).reasons
    reasons.pop(report.NOT_A_PARAMETER, None)
    return Failure(max(reasons, key=reasons.__getitem__), InvalidRequestError) if reasons else None


def is_shared(model: Module) -> bool:
    with contextlib.suppress(Exception):  # the program must not fail because of us
        return WeightSurvey([model]).count().is_shared
    return False


def fall_back(model: Module, name: str, failure: Failure) -> None:
    """Count a fall-back, and then warn of it or raise."""
    # A load that has fallen back is tried again at the model's first call.
    is_new = not has_fallen_back(model)
    _reporter.failed[id(model)] = model
    _reporter.fallbacks += is_new
    note(model, failure.reason)
    if failure.kind is not DaemonUnavailableError:
        _reporter.report_now()
    if OPTIONS.require:
        raise failure.kind(f"cannot share {name}, and --require was given: {failure.reason}")
    # A pipeline has several models, and a daemon that is down or full fails them all alike.
    cause = failure.reason if failure.kind is InvalidRequestError else failure.kind
    if is_new and cause not in _warned:
        _warned.add(cause)
        patching.warn(f"shmtensor: this process has its own copy of {name}: {failure.reason}")


def note(model: Module, why: str) -> None:
    """Have the model in our reports, with this reason for any bytes that interning could move."""
    for module in families.members(model):  # a part may outlive the whole
        _noted[id(module)] = (weakref.ref(module), why)
    _reporter.on_change()


def has_fallen_back(model: Module) -> bool:
    return _reporter.failed.get(id(model)) is model


def _begin_surveys() -> list[WeightSurvey]:
    """All the work that refers to models, so that one which is dropped does not wait for long."""
    modules = []
    for key, (reference, _) in list(_noted.items()):
        module = reference()
        if module is None:
            _noted.pop(key, None)
        else:
            modules.append(module)
    by_why: dict[str, list[Module]] = {}
    for model in families.outermost(modules):
        by_why.setdefault(_noted[id(model)][1], []).append(model)
    return [WeightSurvey(models, why[:_MAX_REASON]) for why, models in by_why.items()]


def _survey() -> _Figures:
    shared = 0
    private = 0
    reasons: Counter[str] = Counter()
    for survey in _begin_surveys():
        survey.count()
        shared += survey.shared_bytes
        private += survey.private_bytes
        reasons.update(survey.private)
        reasons["shared by the file's own mapping"] += survey.in_files
    return _Figures(shared, private, tuple((+reasons).most_common(MAX_REASONS)))


@contextlib.contextmanager
def _repeating_collections() -> Iterator[None]:
    """Run the garbage collector after the block, if it made a full collection during it.

    A survey refers to every model, even to one that the program has dropped. The program's own
    `gc.collect()` cannot free that model then, and the next full collection may never come.
    """
    before = gc.get_stats()[-1]["collections"]
    try:
        yield
    finally:
        if gc.get_stats()[-1]["collections"] != before:
            gc.collect()


class _Reporter:
    """The thread, and what it has told the daemon. A forked child has a new one."""

    def __init__(self) -> None:
        self.fallbacks = 0
        self.failed: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._figures = _Figures()
        self._next_survey = 0.0
        self._survey_cost = 0.0
        self._serials = itertools.count()
        self._told: object = None
        self._connection: Connection | None = None  # the daemon forgets our report if this closes
        self._waiter = InThread()
        self._unstarted = [True]
        # A survey refers to storages, which would look to interning like users that it cannot move.
        self.in_torch = unpatched.RLock()
        self._has_ended = False

    def on_change(self) -> None:
        self._next_survey = 0
        with contextlib.suppress(IndexError, RuntimeError):  # it has started, or no thread can
            self._unstarted.pop()
            start_thread(self._run, ())

    def report_now(self) -> None:
        """So that the daemon knows by the time the call returns, even if the program then ends."""
        with contextlib.suppress(Exception):
            if self._survey_cost < 0.05:  # or a program with many models would take quadratic time
                with self.in_torch:
                    self._measure()
            self._tell()

    def end(self) -> None:
        """Python aborts if it shuts down while another thread is inside torch."""
        self._has_ended = True
        with self.in_torch:
            pass

    def _run(self) -> None:
        while not self._has_ended:
            finish(self._waiter.wait(_INTERVAL))
            try:
                self._look_after_weights()
                self._tell()
            except ShmTensorError:
                pass  # the daemon is away, and is told when it is back
            except Exception:  # the program may be changing a model that we are going through
                logging.getLogger("shmtensor").debug("could not measure weights", exc_info=True)

    def _look_after_weights(self) -> None:
        with self.in_torch:
            if self._has_ended:
                return
            if interning.let_go_if_overwritten() or time.monotonic() >= self._next_survey:
                with _repeating_collections():
                    self._measure()

    def _measure(self) -> None:
        began = time.thread_time()
        self._figures = _survey()
        self._survey_cost = time.thread_time() - began
        self._next_survey = time.monotonic() + self._survey_cost * _RESTS_PER_SURVEY

    def _tell(self) -> None:
        self._connection = daemons.connection()
        channel = self._connection.open(patience=0)
        serial = next(self._serials)
        shared, private, reasons = self._figures
        figures = (shared, private, dict(reasons), self.fallbacks)
        if (channel, figures) != self._told:
            self._connection.call(ReportWeights(serial, *figures), patience=0)
            self._told = (channel, figures)


_noted: dict[int, tuple[weakref.ref[Module], str]] = {}  # by the module's id
_warned: set[object] = set()
_reporter = _Reporter()
atexit.register(lambda: _reporter.end())
reducers.leave_interned_to_torch()


@forks.in_child
def _start_afresh() -> None:
    global _reporter
    _reporter = _Reporter()
    if _noted:
        _reporter.on_change()
