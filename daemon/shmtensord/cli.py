"""The `shmtensord` command: a serving process, under systemd or under a supervisor of its own."""

import logging
import os
import resource
import sys
from collections.abc import Callable
from functools import partial

from shmtensor._wire import address
from shmtensor.errors import ShmTensorError
from shmtensor.sizes import format_size
from shmtensord.net.listeners import FolderTakenError, Listeners
from shmtensord.service import manager
from shmtensord.service.config import Config, load
from shmtensord.service.supervisor import Supervisor

log = logging.getLogger("shmtensord")


def main() -> None:
    sys.exit(_reporting_errors(_start))


def _reporting_errors(work: Callable[[], int]) -> int:
    try:
        return work()
    except (ShmTensorError, OSError) as error:
        print(f"shmtensord: {error}", file=sys.stderr, flush=True)
        return 1


def _start() -> int:
    config = load(sys.argv[1:])
    _log_to_stderr(config.log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0o077)
    try:
        return _serve(config) if manager.has_fd_store() else _supervise(config)
    except FolderTakenError:
        if config.unless_running:
            return 0
        raise


def _supervise(config: Config) -> int:
    listeners = Listeners(config.address, config.users, manager.take_passed_fds())
    if config.detach:
        _detach(address.inside(listeners.folder, "daemon.log"))
    serve = partial(_reporting_errors, partial(_serve, config))
    return Supervisor(listeners, serve, sys.argv[1:]).run()


def _serve(config: Config) -> int:
    # Imported here, so that the supervisor stays small: it needs neither ZeroMQ nor msgspec.
    from shmtensord.service.server import Server

    passed = manager.take_passed_fds()
    listeners = Listeners(config.address, config.users, passed)
    server = Server(config, manager.Manager(), listeners, passed)
    passed.clear()  # closes the fds that no version needs
    log.info("serving %s, with a quota of %s", config.address, format_size(config.max_bytes))
    status = server.run()
    log.info("stopped")
    return status


class _JournalFormatter(logging.Formatter):
    """journald adds the time and the name, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3}.get(record.levelname, 2)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _log_to_stderr(level: str) -> None:
    stderr, handler = os.fstat(sys.stderr.fileno()), logging.StreamHandler()
    if os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        handler.setFormatter(_JournalFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s shmtensord %(levelname)s %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


def _detach(log_path: str) -> None:
    """Go into the background. The working directory stays, since flags may be relative to it."""
    if os.fork():
        os._exit(0)
    os.setsid()
    with open(os.devnull) as nothing, open(log_path, "a") as log_file:
        for fd, file in enumerate((nothing, log_file, log_file)):
            os.dup2(file.fileno(), fd)
