"""`shmtensord`, with its calls that change the disk watched: `watched_daemon.py DATA OUT FLAG...`.

After each such call it writes into OUT every *image* that a power cut could leave of DATA then: a
dict of file names and contents. Contents that were not synced are dropped. So is any choice of the
changes to the folder that were not synced, since a file system may keep some and lose others.

Each sync waits for as long as OUT has a file `stall`, and fails if it has a file `fail`.
"""

import errno
import itertools
import os
import pickle
import sys
import threading
import time
from pathlib import Path

from shmtensord.cli import main

DATA, OUT = map(Path, sys.argv[1:3])
lock = threading.RLock()
pinned = {}  # an fd for each inode, so that its number is never used again
synced_contents = {}
synced_names = {}


def names_now():
    names = {}
    for path in DATA.glob("*"):
        try:
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        names[path.name] = os.fstat(fd).st_ino
        if pinned.setdefault(names[path.name], fd) != fd:
            os.close(fd)
    return names


def cut():
    now = names_now()
    # A file's creation, renaming or removal is kept whole or not at all.
    changed = {inode for _, inode in set(now.items()) ^ set(synced_names.items())}
    with (OUT / "images").open("ab") as out:
        for count in range(len(changed) + 1):
            for kept in itertools.combinations(changed, count):
                names = {name: inode for name, inode in synced_names.items() if inode not in kept}
                names |= {name: inode for name, inode in now.items() if inode in kept}
                pickle.dump({name: synced_contents.get(n, b"") for name, n in names.items()}, out)


def watched(call):
    def watched_call(*arguments, **options):
        with lock:
            result = call(*arguments, **options)
            cut()
        return result

    return watched_call


@watched
def note_sync(fd):
    found = os.fstat(fd)
    now = names_now()
    if found.st_ino == DATA.stat().st_ino:
        synced_names.clear()
        synced_names.update(now)
    elif found.st_ino in pinned:
        synced_contents[found.st_ino] = os.pread(pinned[found.st_ino], found.st_size, 0)


def fsync(fd):
    while (OUT / "stall").exists():
        (OUT / "stalled").touch()
        time.sleep(0.005)
    if (OUT / "fail").exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    note_sync(fd)


os.fsync = fsync
for name in ("rename", "unlink", "pwrite", "ftruncate"):
    setattr(os, name, watched(getattr(os, name)))
del sys.argv[1:3]
main()
