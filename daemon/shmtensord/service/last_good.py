"""The settings on which a serving process last started, for a restart that cannot use newer ones.

They are kept in a memfd in the fd store, because the runtime folder is itself one of the settings.
A full stop empties that store, so a first start has nothing to fall back on.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensord.service.config import Config, Preload, load
from shmtensord.service.manager import Manager

_NAME = "settings"


class LastGood:
    """Call `choose` for the settings, and then start on them inside `trying`."""

    def __init__(self, passed: list[tuple[str, Handle]]) -> None:
        self._file = dict(passed).get(_NAME)
        self._config: Config | None = None
        self._fault: str | None = None  # why the previous process could not start on newer ones
        if self._file:
            with contextlib.suppress(ValueError):  # a kill cut the writing short
                self._read(self._file)

    def choose(self, argv: Sequence[str]) -> tuple[Config, str | None]:
        """The settings to start on. If they are not the ones given, also a complaint to log."""
        good = self._config
        fault = self._fault
        if good is None:
            return load(argv), None
        try:
            given = load(argv)
        except Exception as error:  # whatever is wrong, the entries must stay in reach
            fault = str(error)
        except SystemExit:  # argparse has said why, such as that a group no longer exists
            fault = "a flag is not valid"
        if fault:
            return good, f"{fault} (so the last good settings stay in force)"
        # The folders say where the entries are, and the sockets keep the modes that `users` gave.
        chosen = dataclasses.replace(
            given,
            address=good.address,
            shm_dir=good.shm_dir,
            data_dir=good.data_dir,
            users=good.users,
        )
        complaint = "a new address, shm_dir, data_dir or users needs a full stop"
        return chosen, None if chosen == given else complaint

    @contextlib.contextmanager
    def trying(self, config: Config, manager: Manager) -> Iterator[None]:
        """Settings are good once a start on them has worked, since a port may be taken, say."""
        try:
            yield
        except Exception as error:
            # If the last good ones fail as well, the next start tries the given ones again.
            good = self._config
            if good:
                fault = None if config == good else f"a start on new settings failed: {error}"
                self._write(good, fault, manager)
            raise
        self._write(config, None, manager)

    def _read(self, file: Handle) -> None:
        text = os.pread(file.fd, os.fstat(file.fd).st_size, 0)
        saved = json.loads(text)
        values = saved["config"]
        values |= {key: Path(values[key]) for key in ("address", "shm_dir")}
        values["data_dir"] = values.get("data_dir") and Path(values["data_dir"])
        values["metrics"] = values["metrics"] and tuple(values["metrics"])
        values["preload"] = tuple(Preload(**table) for table in values["preload"])
        # Another release may have written them, with more settings or fewer.
        known = {field.name for field in dataclasses.fields(Config)} & values.keys()
        self._config = Config(**{key: values[key] for key in known})
        self._fault = saved["fault"]

    def _write(self, config: Config, fault: str | None, manager: Manager) -> None:
        text = json.dumps({"config": dataclasses.asdict(config), "fault": fault}, default=str)
        file = self._file or Handle(libc.memfd_create(_NAME))
        # Spaces cover the end of a longer text, so that one write replaces all of it.
        os.pwrite(file.fd, text.encode().ljust(os.fstat(file.fd).st_size), 0)
        if not self._file:
            manager.store(_NAME, file.fd)
