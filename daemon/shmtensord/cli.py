"""The `shmtensord` command."""

import argparse
import logging
import math
import os
import resource
import sys
from pathlib import Path
from typing import get_args

from shmtensor import __version__
from shmtensor.errors import ShmTensorError
from shmtensor.memory import Strategy
from shmtensor.sizes import format_size, parse_size
from shmtensor.transport import address
from shmtensord.config import Config, default_max_bytes
from shmtensord.listeners import Listeners
from shmtensord.server import Server, log


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s shmtensord: %(message)s")
    try:
        config = Config(
            address.given(arguments.address) or address.default(),
            default_max_bytes() if arguments.max_bytes is None else arguments.max_bytes,
            arguments.strategy,
            arguments.shm_dir.absolute(),
            arguments.exit_when_idle,
        )
        _serve(config, detach=arguments.detach)
    except (ShmTensorError, OSError) as error:
        sys.exit(f"shmtensord: {error}")


def _serve(config: Config, *, detach: bool) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0o077)
    listeners = Listeners(config.address)
    try:
        if detach:  # before ZeroMQ starts its threads
            _detach(address.inside(listeners.folder, "daemon.log"))
        server = Server(config, listeners)
        log.info("serving %s, with a quota of %s", config.address, format_size(config.max_bytes))
        server.run()
        log.info("stopped")
    finally:
        listeners.close()


def _detach(log_path: str) -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    os.chdir("/")
    with open(os.devnull) as nothing, open(log_path, "a") as log_file:
        for fd, file in enumerate((nothing, log_file, log_file)):
            os.dup2(file.fileno(), fd)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shmtensord", description="The shared-memory tensor daemon.")
    add = parser.add_argument
    add(
        "--address",
        metavar="DIR",
        help=f"the runtime folder (default: ${address.VARIABLE}, else per user)",
    )
    add(
        "--max-bytes",
        type=_size,
        metavar="SIZE",
        help="the quota, like 8GiB (default: 80%% of memory)",
    )
    add(
        "--strategy",
        choices=get_args(Strategy),
        default=Config.strategy,
        help="for publishers that name none",
    )
    add(
        "--shm-dir",
        type=Path,
        metavar="DIR",
        default=Config.shm_dir,
        help="the tmpfs for file_system (default: %(default)s)",
    )
    add(
        "--exit-when-idle",
        type=float,
        metavar="SECONDS",
        default=math.inf,
        help="stop after this long with no entry and no client",
    )
    add("--detach", action="store_true", help="return once listening, and log to DIR/daemon.log")
    add("--version", action="version", version=__version__)
    return parser
