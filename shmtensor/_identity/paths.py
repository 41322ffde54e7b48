"""The stamps of the files whose paths some objects hold, and of the files in their folders.

`Reads` sees most of what code opens. These stamps are for the rest: what native code opens, and
what is read once and then kept in memory. A held path may also be where the job writes, and its
logs and checkpoints must not make it cold. A file that is left out here for looking like one of
those still counts whenever `Reads` sees it being read.
"""

import os
import posix
import re
import stat
import sys
from collections.abc import Iterable, Iterator

from shmtensor._identity import stamps
from shmtensor._identity.findings import Findings, Underivable

# Libraries whose every read `Reads` can see.
_VISIBLE = {"numpy", "torch", "PIL", "safetensors", "shmtensor", "tqdm", "yaml"} | (
    sys.stdlib_module_names - {"ctypes", "_ctypes", "subprocess", "multiprocessing", "dbm"}
)
_STARTS_PROGRAMS = {"system", "popen", "ProcessPoolExecutor"}
_FEW = 1000  # strings that are worth a system call each
_MAX_VISIBLE_TREE = 100_000  # names below a folder, if `Reads` will see which of them are read

_LOG = re.compile(rb".*\.(log(\.\d+)?|out|err|pid|lock|tmp|pyc)$|events\.out\.|lock\.mdb$")
_CHECKPOINT = re.compile(
    rb".*\.(py|ipynb|pt|pth|ckpt)$"
    rb"|(ckpt|checkpoint|epoch|step|last|best|logs?|metrics|results)([\W_\d].*)?"
    rb"\.(bin|safetensors|pkl|txt|jsonl?|csv)$"
)
_OUTPUT_FOLDER = re.compile(
    rb"(\w+_)?logs?$|(runs|wandb|mlruns|outputs?|checkpoints?|ckpts?)$|checkpoint-\d+$"
)
_OUTPUT_HOLDER = re.compile(r"(?i)(.*_)?(out|outputs?|logs?|logging|save)(_?(dir|path|file))?$")
_WILDCARD = re.compile(r"[*?\[{%]")


class HeldPaths:
    def __init__(self, findings: Findings) -> None:
        self._has_code = findings.has_code
        self._is_visible = (
            findings.has_code
            and findings.libraries <= _VISIBLE
            and not findings.used & _STARTS_PROGRAMS
        )
        only_written = findings.written - findings.used
        outputs = findings.constants & only_written
        # In code, "." is far more often a separator than a folder.
        self._constants = {each for each in findings.constants - outputs if each.strip(".")}
        self._inputs = set(self._constants)
        for holder, strings in findings.strings.items():
            if holder in only_written or (self._is_visible and _OUTPUT_HOLDER.match(holder)):
                outputs |= strings
            elif holder != "__file__":
                self._inputs |= strings
        self._output_names = {_encoded(os.path.basename(each)) for each in outputs - self._inputs}
        self._being_written = _open_for_writing()

    def facts(self) -> Iterator[bytes]:
        folders = []
        for text in sorted(_candidates(self._inputs)):
            path = _expanded(text)
            status = stamps.status_of(path)
            if status is None:
                folders += self._folder_in_pattern(text)
            elif stat.S_ISDIR(status.st_mode):
                folders.append(path)
            elif not (self._has_code and _LOG.match(path)):
                yield from self._file(path, status)
        if folders:
            yield from self._folders(folders)

    def _file(self, path: bytes, status: os.stat_result) -> Iterator[bytes]:
        is_log = (status.st_dev, status.st_ino) in self._being_written
        if stat.S_ISREG(status.st_mode) and not is_log and not stamps.is_system(path):
            yield path + b"\0" + stamps.settled(path, status)

    def _folder_in_pattern(self, text: str) -> list[bytes]:
        """`data` for "data/*.h5", or for the constant in f"data/part-{index}.h5"."""
        if text not in self._constants and not _WILDCARD.search(text):
            return []
        start = _WILDCARD.split(text, maxsplit=1)[0]
        folder, name = os.path.split(start)
        is_pattern = start != text or (text in self._constants and "." not in name)
        return [_expanded(folder)] if folder and is_pattern else []

    def _folders(self, folders: list[bytes]) -> Iterator[bytes]:
        endings = {text[text.rfind(".") :] for text in self._inputs if "." in text[-13:]}
        extensions = {_encoded(each) for each in endings if each[1:].isalnum()}
        walked: set[bytes] = set()
        for folder in sorted(set(folders)):
            if os.path.dirname(folder) not in walked and not self._is_too_broad(folder):
                walked.add(folder)
                yield from self._folder(folder, extensions)
            elif os.path.dirname(folder) in walked and not self._enters(os.path.basename(folder)):
                yield from self._folder(folder, extensions)

    def _is_too_broad(self, folder: bytes) -> bool:
        real = os.path.realpath(folder)
        if real in (b"/", b"/tmp", b"/var/tmp", b"/dev/shm", os.path.expanduser(b"~")):
            return True
        here = os.getcwdb()
        is_around_us = here.startswith(real + b"/") or here == real
        is_separator = not folder.strip(b"./") and here != real
        return stamps.is_system(real) or is_separator or (self._is_visible and is_around_us)

    def _folder(self, folder: bytes, extensions: set[bytes]) -> list[bytes]:
        limit = _MAX_VISIBLE_TREE if self._is_visible else stamps.MAX_TREE
        wanted = []
        for count, entry in enumerate(stamps.files_below(folder, self._enters)):
            if count == limit and self._is_visible:
                return []
            if count == limit:
                name = os.fsdecode(folder)
                raise Underivable(f"the folder {name!r} (it has more than {limit:,} files)")
            if self._counts(entry.name, extensions):
                wanted.append(entry.path)
        found: list[bytes] = []
        for path in wanted:
            status = stamps.status_of(path)
            if status is not None:
                found += self._file(path, status)
        return found

    def _enters(self, name: bytes) -> bool:
        if os.fsdecode(name) in self._inputs:
            return True
        is_output = name in self._output_names or _OUTPUT_FOLDER.match(name)
        return not name.startswith(b".") and not (self._has_code and is_output)

    def _counts(self, name: bytes, extensions: set[bytes]) -> bool:
        if name in self._output_names or _LOG.match(name):
            return False
        if not self._has_code or os.fsdecode(name) in self._inputs:
            return True
        if name.startswith(b"."):
            return False
        is_mentioned = name[name.rfind(b".") :] in extensions
        if self._is_visible and extensions:
            return is_mentioned and not name.startswith((b"ckpt", b"checkpoint", b"epoch"))
        return is_mentioned or not _CHECKPOINT.match(name)


def _encoded(text: str) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeError:
        return b""  # which names no file


def _expanded(text: str) -> bytes:
    is_in_a_home = text.startswith("~") and _encoded(text)
    return _encoded(os.path.expanduser(text) if is_in_a_home else text)


def _candidates(strings: set[str]) -> Iterable[str]:
    """The strings that may be paths. Of many, only those that start like one are tried."""
    short = (each for each in strings if 0 < len(each) < 4096 and "\0" not in each)
    if len(strings) <= _FEW:
        return short
    try:
        starts = {"", ".", "..", "~", *posix.listdir(".")}
    except OSError:
        return short
    return (each for each in short if each.partition("/")[0] in starts)


def _open_for_writing() -> set[tuple[int, int]]:
    """The files that this process has open only to write, such as its redirected output."""
    files = set()
    for fd in posix.listdir("/proc/self/fd"):
        try:
            access = posix.lstat(f"/proc/self/fd/{fd}").st_mode
            status = posix.stat(int(fd))
        except OSError:
            continue
        if not access & stat.S_IRUSR:
            files.add((status.st_dev, status.st_ino))
    return files
