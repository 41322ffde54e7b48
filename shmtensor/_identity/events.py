"""What each audit event, and each call that a spy reports, says about the code's inputs."""

import fnmatch
import functools
import os
import re
import stat
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from shmtensor._entries import audit
from shmtensor._identity import branches, libraries, stamps
from shmtensor._identity.stamps import FILE, Subject

NETWORK = frozenset({"socket.connect", "http.client.send"})
AUDITED = frozenset(
    {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.chdir", "sqlite3.connect"}
    | {"subprocess.Popen", "os.system", "os.posix_spawn"}
    | NETWORK
    | audit.EVENTS
)

# What the code did with a subject.
READ = 0
LOOKED = 1  # it asked whether the file is there, or named it to another program
WROTE = 2
APPENDED = 3
USED = 4  # a server

_HUB_VARIABLES = (b"HF_HOME", b"HF_HUB_CACHE", b"XDG_CACHE_HOME")
# These ask a server only whether their files are up to date, which `branches` can ask again.
_DOWNLOADERS = (
    *("huggingface_hub.", "datasets.load"),
    *("transformers.utils.hub", "transformers.safetensors_conversion"),
)
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_WORDS = re.compile(rb"""[^\s'"<>|;&=(),]+""")
# Code whose reads are no input: imports, tracebacks and logging.
_MACHINERY = re.compile(
    r"<frozen (importlib|zipimport)|.*/(importlib[/_]metadata|logging)/"
    r"|.*/(linecache|tempfile|inspect|pkgutil|platform)\.py$"
)
_OUR_PLUMBING = re.compile(r".*/shmtensor/(_session|_segments|_os|_identity|_items/(cache|queue))/")
# Code that only looks at a path or a variable on behalf of its caller.
_GO_BETWEENS = re.compile(
    r"<frozen (os|posixpath|genericpath|_collections_abc)>|.*/shmtensor/_identity/spies\.py$"
    r"|.*/(os|posixpath|genericpath|_collections_abc|pathlib|pathlib/\w+)\.py$"
)


def uses(event: str, argument: Any, caller: FrameType) -> Iterator[tuple[Subject, int]]:
    """What an event says that the code depends on, or has made."""
    if event in ("variable", "variable names"):
        # Libraries consult many variables, such as RANK, that do not change what they return.
        if _maker(caller) == "user":
            kind = stamps.VARIABLE if event == "variable" else stamps.VARIABLE_NAMES
            yield (kind, os.fsencode(argument or "")), READ
        return
    for (kind, name), use in _file_uses(event, argument, caller):
        if use in (WROTE, APPENDED):
            yield (kind, name), use
        elif not _is_ignored(name) and not _is_machinery(caller):
            yield (kind, name), use
            if branches.repository_of(name):
                for variable in _HUB_VARIABLES:
                    yield (stamps.VARIABLE, variable), READ
                noted = branches.being_noted(caller)
                if noted:
                    yield (stamps.BRANCH, noted), READ


def server_of(event: str, argument: Any, caller: FrameType) -> str | None:
    """The host that one of the `NETWORK` events is for, if the code may get data from it."""
    address = argument[1] if event == "socket.connect" else (argument[0].host,)
    if not isinstance(address, tuple) or _is_machinery(caller):
        return None
    frame: FrameType | None = caller
    while frame and _role(frame.f_code.co_filename) != "user":
        if str(frame.f_globals.get("__name__")).startswith(_DOWNLOADERS):
            return None
        frame = frame.f_back
    return str(address[0])


def is_in_a_pool(caller: FrameType) -> bool:
    """Whether this thread is a worker of one of the standard library's pools."""
    frames = (frame for frame, _ in traceback.walk_stack(caller))
    return any(frame.f_globals.get("__name__") in _POOLS for frame in frames)


def _file_uses(event: str, argument: Any, caller: FrameType) -> Iterator[tuple[Subject, int]]:
    if event == "open":
        path, _, flags = argument
        if not isinstance(path, int):
            yield (FILE, os.fsencode(path)), _use_of(flags)
    elif event == "look":
        yield (FILE, os.fsencode(argument)), LOOKED
    elif event == "load":
        for path in argument if isinstance(argument, list) else [argument]:
            yield _whole(os.fsencode(path)), READ
    elif event == "link":
        yield (stamps.LINK, os.fsencode(argument)), READ
    elif event == "working directory":
        yield (stamps.WORKING_DIRECTORY, b""), READ
    elif event in ("os.listdir", "os.scandir"):
        folder = argument[0] or "."
        if isinstance(folder, int):
            folder = os.readlink(f"/proc/self/fd/{folder}")
        yield (stamps.LISTING, os.fsencode(folder) + b"\0" + _glob_regex(caller)), READ
    elif event in ("os.mkdir", "os.rename"):
        path = os.fsencode(argument[event == "os.rename"])
        if event == "os.rename" or stamps.status_of(path) is None:
            yield (FILE, path), WROTE
    elif event == "sqlite3.connect":
        path = os.fsencode(argument[0]).removeprefix(b"file:").partition(b"?")[0]
        yield (FILE, path), READ
        yield (FILE, path + b"-wal"), READ
    elif event == "subprocess.Popen":
        yield from _named_in(argument[1], argument[2])
    else:
        yield from _named_in(argument[event == "os.posix_spawn"], None)


def _use_of(flags: int) -> int:
    if flags & (os.O_TRUNC | os.O_EXCL):
        return WROTE
    return APPENDED if flags & os.O_WRONLY else READ


def _whole(path: bytes) -> Subject:
    status = stamps.status_of(path)
    return (stamps.TREE if status and stat.S_ISDIR(status.st_mode) else FILE), path


def _named_in(command: Any, directory: Any) -> Iterator[tuple[Subject, int]]:
    """The paths in another program's command line, since what it opens cannot be seen."""
    for part in command if isinstance(command, list | tuple) else [command]:
        text = os.fsencode(part)
        for word in dict.fromkeys([text, *_WORDS.findall(text)]):
            if len(word) > 4096 or not word.strip(b"./"):
                continue
            path = os.path.join(os.fsencode(directory or ""), word)
            folder, name = os.path.split(path)
            if b"*" in name or b"?" in name:
                listing = (folder or b".") + b"\0" + _regex_for(name)
                yield (stamps.LISTING, listing), READ
                if stamps.status_of(folder or b"."):
                    for match in fnmatch.filter(os.listdir(folder or b"."), name):
                        yield _whole(os.path.join(folder, match)), LOOKED
            else:
                yield _whole(path), LOOKED


def _regex_for(pattern: str | bytes) -> bytes:
    return os.fsencode(fnmatch.translate(os.fsdecode(pattern)))


def _glob_regex(caller: FrameType) -> bytes:
    """The names that a glob wants from the folder that it lists, or nothing if it may be all."""
    frame: FrameType | None = caller
    while frame and frame.f_globals.get("__name__") in ("glob", "pathlib"):
        name = frame.f_code.co_qualname
        if name == "_glob1":
            return _regex_for(frame.f_locals["pattern"])
        if name == "_WildcardSelector._select_from":
            match = getattr(frame.f_locals["self"], "match", None)
            regex = getattr(match, "__self__", None)
            is_plain = isinstance(regex, re.Pattern) and not regex.flags & re.IGNORECASE
            return os.fsencode(regex.pattern) if regex and is_plain else b""
        if name not in ("_iterdir", "_listdir", "Path._scandir"):
            break
        frame = frame.f_back
    return b""


def _is_empty(path: bytes) -> bool:
    status = stamps.status_of(path)
    return status is None or not status.st_size


def _is_ignored(path: bytes) -> bool:
    if path.endswith(b".lock") and _is_empty(path):
        return True  # each holder of a file lock touches the file
    return stamps.is_system(path) or libraries.is_library_file(os.fsdecode(path))


@functools.lru_cache(maxsize=4096)
def _role(filename: str) -> str:
    if not libraries.is_library_file(filename):
        return "user"
    if _GO_BETWEENS.match(filename):
        return "go-between"
    if filename.startswith(libraries.OURS):
        return "plumbing" if _OUR_PLUMBING.match(filename) else "ours"
    return "machinery" if _MACHINERY.match(filename) else "library"


def _roles(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield _role(frame.f_code.co_filename)
        frame = frame.f_back


def _is_machinery(caller: FrameType) -> bool:
    """Whether we make this call ourselves, or machinery lies between it and the watched code."""
    if _maker(caller) == "plumbing":
        return True
    for role in _roles(caller):
        if role not in ("library", "go-between"):
            return role == "machinery"
    return False


def _maker(caller: FrameType) -> str | None:
    """The role of the code for which a call is made."""
    return next((role for role in _roles(caller) if role != "go-between"), None)
