"""Whether systemd-logind deletes a user's files in /dev/shm at their last logout."""

import contextlib
import re
from pathlib import Path

from shmtensor._os.accounts import user_name

_FOLDERS = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")
_FIRST_ORDINARY_UID = 1000
_SETTING = re.compile(r"^[ \t]*(#?)RemoveIPC[ \t]*=[ \t]*(\w+)", re.MULTILINE)


def why_files_stay(uid: int, root: Path) -> str | None:
    """Why this user's files outlast a logout, or None if logind deletes them."""
    if not (root / "run/systemd/system").is_dir():
        return "systemd is not running here"
    if uid < _FIRST_ORDINARY_UID:
        return "logind leaves the files of system users alone"
    if (root / "var/lib/systemd/linger" / user_name(uid)).exists():
        return "you have lingering on, so your files stay after you log out"
    return None if _removes_ipc(root) else "RemoveIPC is off"


def _removes_ipc(root: Path) -> bool:
    """Read the RemoveIPC setting by systemd's rules.

    Of several files with the same name, only the one in the latest of `_FOLDERS` counts. The main
    file is read first and then the drop-in files in order of name, and the last setting wins.
    """
    main = {file.name: file for each in _FOLDERS for file in (root / each).glob("logind.conf")}
    drop_ins = {
        file.name: file for each in _FOLDERS for file in (root / each).glob("logind.conf.d/*.conf")
    }
    settings = [("#", "yes")]
    for file in [*main.values(), *(drop_ins[name] for name in sorted(drop_ins))]:
        with contextlib.suppress(OSError):
            settings += _SETTING.findall(file.read_text(errors="replace"))
    # The logind.conf that a distribution ships shows its default as a commented-out line. Such
    # lines are sorted first, so that one is used only if there is no real setting.
    _, value = sorted(settings, key=lambda setting: not setting[0])[-1]
    return value.lower() in ("1", "y", "yes", "t", "true", "on")
