"""The requests that change a cache which exists. `commands` has `Equip` and `Grow`."""

from shmtensor._wire.commands import Command, Count, Seconds, Text
from shmtensor._wire.replies import Reply


class FitCache(Command[Reply]):
    """Give a cache these terms. It is cleared if its values take more than `max_bytes`."""

    op = "fit_cache"
    repeatable = True
    version_id: Text
    max_bytes: Count
    idle_ttl: Seconds | None = None
    evictable: bool = True


class ClearCache(Command[Reply]):
    """Drop all of a cache's values, and free their memory."""

    op = "clear_cache"
    repeatable = True
    version_id: Text
