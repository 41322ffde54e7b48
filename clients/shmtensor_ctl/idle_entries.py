"""The entries that no one has used for a while, which `shmtensor-ctl prune` deletes."""

import contextlib
import time
from collections.abc import Iterator

from shmtensor import Client, Entry, NotFoundError, VersionConflictError


def prune(
    client: Client, pattern: str, idle: float, *, owner: str | None, all_users: bool, dry_run: bool
) -> Iterator[Entry]:
    """Yields each entry once it is deleted, or in a dry run, each that would be."""

    def is_idle(entry: Entry) -> bool:
        return not entry.num_leases and time.time() - entry.last_used >= idle

    # The listing includes other users' entries, and only the daemon knows which user a name or a
    # uid means. So each name goes back to the daemon with the owner that was asked for, and is
    # skipped if that owner has no such entry.
    listed = filter(is_idle, client.list(pattern))
    targets = [(entry.name, entry.owner if all_users else owner) for entry in listed if entry.name]
    for name, whose in dict.fromkeys(targets):
        with contextlib.suppress(NotFoundError, VersionConflictError):  # gone, or in use by now
            if not dry_run:
                yield client.delete(name, owner=whose, if_idle=idle)
                continue
            entry = client.info(name, owner=whose)
            if is_idle(entry):
                yield entry
