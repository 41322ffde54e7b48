"""Whose code a file is, and which release of a library is installed."""

import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

_STANDARD = os.path.dirname(os.__file__) + "/"
OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
_INSTALL_FOLDERS = ("/site-packages/", "/dist-packages/")


def is_library_file(path: str) -> bool:
    """An editable install is not one, as its files stay where the user works on them."""
    is_installed = any(folder in path for folder in _INSTALL_FOLDERS)
    return is_installed or path.startswith((_STANDARD, OURS, "<frozen "))


def is_library(module_name: object) -> bool:
    """Whether this module comes with Python or from an installed package. Imports nothing."""
    if not isinstance(module_name, str):
        return False
    top = module_name.partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return False
    location = _location(top)
    if location is None:
        return top in sys.stdlib_module_names
    return is_library_file(location)


def _location(top: str) -> str | None:
    module = sys.modules.get(top)
    file = getattr(module, "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return file
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.has_location:
        return spec.origin
    return next(iter(spec.submodule_search_locations or ()), None)


@functools.cache
def release(top: str) -> str:
    """The installed version of a package, and a digest of the files that its installer recorded.

    The digest tells apart two builds with one version number, such as of the user's own package.
    """
    location = _location(top) or ""
    if top == "shmtensor":
        return str(sys.modules[top].__version__)
    for folder in _INSTALL_FOLDERS:
        before, found, _ = location.rpartition(folder)
        if found:
            return _installed(Path(before + found), top) or str(os.stat(location).st_mtime_ns)
    return sys.version


def _installed(site: Path, top: str) -> str:
    records = sorted(site.glob("*-info"))
    namesakes = [each for each in records if each.name.lower().startswith(f"{top.lower()}-")]
    starts = (f"{top}/".encode(), f"{top}.".encode())
    found = []
    for record in namesakes or records:
        try:
            text = b"\n" + (record / "RECORD").read_bytes()
        except OSError:
            text = b""
        if namesakes or any(b"\n" + start in text for start in starts):
            lines = [line for line in text.splitlines() if line.startswith(starts)]
            sources = sorted(line for line in lines if b".pyc," not in line)
            found.append(f"{record.name} {hashlib.sha256(b''.join(sources)).hexdigest()}")
    return " ".join(found)
