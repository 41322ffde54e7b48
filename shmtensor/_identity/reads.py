"""Which files, folders, environment variables and entries a piece of code reads.

Events come from an audit hook and from `spies`. One from a thread that is inside a `Reads` goes to
that thread's own, and to those that were active where the thread was started. One from any other
thread goes to all of them, because that thread may be a pool's, at work for any. The exceptions,
for servers and entries, are in `_EventRouter._route`.
"""

import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

import msgpack
import msgspec

from shmtensor._entries import audit
from shmtensor._identity import branches, entries, events, spies, stamps
from shmtensor._identity.events import APPENDED, LOOKED, READ, USED, WROTE
from shmtensor._identity.stamps import ABSENT, Subject
from shmtensor._os import libc, unpatched
from shmtensor._session import forks


class Reads:
    """A context manager. Afterwards `stamps` describes what the code inside read, or is empty."""

    stamps = b""
    server: str | None = None  # one that the code talked to, and whose data no stamp covers

    def __enter__(self) -> Self:
        self._thread = unpatched.get_ident()
        self._taken: dict[Subject, bytes] = {}
        self._uses: set[tuple[Subject, int]] = set()
        self._has_moved = False  # to another working directory
        self._journal: int | None = None  # the fd through which forked children report
        self._is_inherited = False
        _router.begin(self)
        return self

    def __exit__(self, *_: object) -> None:
        _router.end(self)
        self._read_journal()
        if not self._taken:
            self.stamps = b""
            return
        inputs = list(self._inputs())
        if not any(name.startswith(b"/") for _, name, _ in inputs):
            inputs = [each for each in inputs if each[0] != stamps.WORKING_DIRECTORY]
        self.stamps = msgpack.packb(inputs) if inputs else b""

    def _note(self, subject: Subject, use: int, stamp: bytes | None = None) -> None:
        kind, name = subject
        if kind == stamps.SERVER:
            self.server = name.decode()
        if self._has_moved and kind <= stamps.LINK:
            subject = (kind, os.path.join(os.getcwdb(), name))
        if (subject, use) in self._uses:
            return
        self._uses.add((subject, use))
        is_own = (subject, WROTE) in self._uses
        if use in (READ, LOOKED) and subject not in self._taken:
            if stamp is None:
                stamp = ABSENT if is_own else stamps.take(subject)
            self._taken[subject] = stamp
        if self._is_inherited and self._journal is not None:
            record = (*subject, use, self._taken.get(subject, ABSENT))
            os.write(self._journal, msgpack.packb(record))

    def _read_journal(self) -> None:
        if self._journal is None or self._is_inherited:
            return
        with open(self._journal, "rb") as journal:
            self._journal = None
            records = os.pread(journal.fileno(), os.fstat(journal.fileno()).st_size, 0)
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        unpacker.feed(records)
        for kind, name, use, stamp in unpacker:
            self._note((kind, name), use, stamp)

    def _inputs(self) -> Iterator[tuple[int, bytes, bytes]]:
        """What was read, without the code's own logs and temporary files."""
        uses = self._uses.copy()  # another thread may still be adding to it
        made = {name for (_, name), use in uses if use == WROTE}
        downloads = set(filter(None, map(branches.repository_of, made)))
        for subject, stamp in self._taken.copy().items():
            kind, name = subject
            if (subject, APPENDED) in uses and (subject, READ) not in uses:
                continue
            if made and kind <= stamps.TREE:
                path = name.partition(b"\0")[0]
                if _is_within(path, made) and stamps.status_of(path) is None:
                    continue
                is_fetched = branches.repository_of(path) in downloads
                if is_fetched or (path in made and stamp == ABSENT):
                    stamp = stamps.take(subject)  # a later run may find it there, and read it
            yield kind, name, stamp


def _is_within(path: bytes, places: set[bytes]) -> bool:
    while path and path not in places:
        path = path.rpartition(b"/")[0]
    return bool(path)


def are_unchanged(recorded: bytes) -> bool:
    """Whether everything that a `Reads` saw is still as it was."""
    if not recorded:
        return True
    try:
        inputs = msgspec.msgpack.decode(recorded, type=list[tuple[int, bytes, bytes]])
        for kind, name, stamp in inputs:
            if not stamps.still_holds((kind, name), stamp):
                return False
    except (msgspec.DecodeError, ValueError, OSError, re.error):
        return False
    # What is made from a cached value depends on all that the value was made from.
    for reads in _router.listeners() if _router.active else ():
        for kind, name, stamp in inputs:
            reads._note((kind, name), READ, stamp)
    return True


class _EventRouter:
    """The active `Reads` of this process, and the routing of events to them."""

    def __init__(self) -> None:
        self.active: tuple[Reads, ...] = ()
        self._lock = unpatched.RLock()
        self._spies = spies.Spies(self.report)
        self._is_hooked = False
        self._busy: set[int] = set()  # threads whose events come from our own stamping
        self._starters: weakref.WeakKeyDictionary[Any, list[Reads]] = weakref.WeakKeyDictionary()

    def begin(self, reads: Reads) -> None:
        with self._lock:
            if not self._is_hooked:
                self._is_hooked = True
                sys.addaudithook(_audit)
                forks.before(self._before_fork)
                forks.in_child(self._in_child)
            self._spies.place()
            self.active += (reads,)

    def end(self, reads: Reads) -> None:
        with self._lock:
            self.active = tuple(each for each in self.active if each is not reads)
            if not self.active:
                self._spies.remove()

    def listeners(self) -> list[Reads]:
        active = self.active
        thread = unpatched.get_ident()
        own = [each for each in active if each._thread == thread]
        if not own or len(own) == len(active):
            return list(active)
        starters = self._starters.get(threading.current_thread(), ())
        return own + [each for each in starters if each in active]

    def _before_fork(self) -> None:
        for reads in self.listeners():
            if reads._journal is None:
                memory = libc.memfd_create("shmtensor-reads")
                reads._journal = os.open(f"/proc/self/fd/{memory}", os.O_RDWR | os.O_APPEND)
                os.close(memory)

    def _in_child(self) -> None:
        self._lock = unpatched.RLock()
        self._busy = set()
        self.active = tuple(each for each in self.listeners() if each._journal is not None)
        for reads in self.active:
            reads._is_inherited = True
            reads._thread = unpatched.get_ident()
        if not self.active:
            self._spies.remove()

    def importing(self, name: str) -> None:
        if spies.import_early(name):
            with self._lock:
                if self.active:
                    self._spies.place(after_import=True)

    def report(self, event: str, argument: Any) -> None:
        thread = unpatched.get_ident()
        if not self.active or thread in self._busy:
            return
        self._busy.add(thread)
        try:
            self._route(event, argument, sys._getframe(2))
        except (OSError, ValueError, TypeError, OverflowError):
            pass  # a bad argument, which the call itself will raise for in its own words
        finally:
            self._busy.discard(thread)

    def _route(self, event: str, argument: Any, caller: FrameType) -> None:
        listeners = self.listeners()
        if event == "thread":
            self._starters[argument] = listeners
        elif event == "os.chdir":
            for reads in self.active:
                reads._has_moved = True
        elif event in events.NETWORK:
            # Not to all listeners: a thread that reports metrics is at work for none of them.
            server = events.server_of(event, argument, caller)
            if server:
                for reads in self._of_this_thread():
                    reads._note((stamps.SERVER, server.encode()), USED)
        elif event in audit.EVENTS:
            # Nor is one that keeps up with live weights, and would keep every build cold.
            for reads in listeners if events.is_in_a_pool(caller) else self._of_this_thread():
                reads._note((stamps.ENTRY, entries.subject(event, *argument)), READ)
        else:
            for subject, use in events.uses(event, argument, caller):
                for reads in listeners:
                    reads._note(subject, use)

    def _of_this_thread(self) -> list[Reads]:
        """Those that this thread is inside, or was started inside."""
        thread = unpatched.get_ident()
        starters = self._starters.get(threading.current_thread(), ())
        return [each for each in self.active if each._thread == thread or each in starters]


_router = _EventRouter()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _router.active:
        return
    if event in events.AUDITED:
        _router.report(event, arguments)
    elif event == "import" and arguments[1] is None:  # with a file, it is already under way
        _router.importing(arguments[0])
