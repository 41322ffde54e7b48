"""The `shmtensord` command: a serving process, under systemd or under a supervisor of its own."""

import contextlib
import logging
import os
import resource
import sys
from collections.abc import Callable
from functools import partial

from shmtensor._os.handles import Handle
from shmtensor._units import format_size
from shmtensor._wire import address
from shmtensor.errors import ShmTensorError
from shmtensord.net.listeners import FolderTakenError, Listeners, is_supervised
from shmtensord.service import manager
from shmtensord.service.config import Config
from shmtensord.service.credentials import require_true_credentials
from shmtensord.service.last_good import LastGood
from shmtensord.service.supervisor import Supervisor, leave_terminal_signals_to_supervisor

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
    """Serve, if a service manager will hold our fds through a crash. Else be that manager."""
    passed = manager.take_passed_fds()
    config, complaint = LastGood(passed).choose(sys.argv[1:])
    _log_to_stderr(config.log_level)
    if complaint:
        log.error("%s", complaint)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0o077)
    try:
        return _serve(config, passed) if manager.has_fd_store() else _supervise(config, passed)
    except FolderTakenError:
        if config.unless_running:
            return 0
        raise


def _listen(config: Config, passed: list[tuple[str, Handle]]) -> Listeners:
    if config.users is not None:
        require_true_credentials()  # before anything is opened to them
    listeners = Listeners(config.address, config.users, passed)
    # Other users may be let into the folder, and a log that is already there may have any mode.
    with contextlib.suppress(FileNotFoundError):
        os.chmod(address.inside(listeners.folder, "daemon.log"), 0o600)
    if config.users is None and listeners.may_admit_others():
        require_true_credentials()
    return listeners


def _supervise(config: Config, passed: list[tuple[str, Handle]]) -> int:
    """Open the sockets, and fork one serving process after another on them."""
    listeners = _listen(config, passed)
    passed.clear()  # the listeners have their own copies
    if config.detach:
        _detach(address.inside(listeners.folder, "daemon.log"))
    serve = partial(_reporting_errors, lambda: _serve(config, manager.take_passed_fds()))
    return Supervisor(listeners, serve, sys.argv[1:]).run()


def _serve(config: Config, passed: list[tuple[str, Handle]]) -> int:
    # Imported here, so that the supervisor stays small: it needs neither ZeroMQ nor msgspec.
    from shmtensord.service.server import Server

    supervised = is_supervised(passed)
    if supervised:
        leave_terminal_signals_to_supervisor()
    holder = manager.Manager(is_systemd=not supervised)
    with LastGood(passed).trying(config, holder):
        server = Server(config, holder, _listen(config, passed), passed)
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
    stderr = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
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
