"""Where a branch on the Hugging Face Hub stands, for code that has downloaded from it.

Such code would get the branch's new files if it ran again, though nothing on this machine has
changed. So its stamps say which commit it was given, and a later caller asks the hub again.
"""

import os
import re
from types import FrameType

import msgspec

_REPOSITORY = re.compile(rb".*/(model|dataset|space)s--[^/\0]+")
# This notes the hub's answer in the cache. A call with `local_files_only` never gets there.
_NOTING = "_cache_commit_hash_for_specific_revision"
_NOTED = ("storage_folder", "revision", "commit_hash")
_PATIENCE = 4.0  # seconds
_CLOSED = (401, 403, 404)  # the branch is gone, or takes a token that only the code has

_verdicts: dict[bytes, bool] = {}  # so that a dataset's hits make no requests
forget = _verdicts.clear


def repository_of(path: bytes) -> bytes | None:
    """The folder in huggingface_hub's cache that a path is in, if any."""
    match = _REPOSITORY.match(path) if b"s--" in path else None
    return match[0] if match else None


def being_noted(caller: FrameType) -> bytes | None:
    """A repository's folder, a branch and its commit, if the hub has just told them to the code."""
    frame: FrameType | None = caller
    while frame and frame.f_code.co_name != _NOTING:
        frame = frame.f_back
    if frame is None:
        return None
    return msgspec.msgpack.encode([os.fsencode(str(frame.f_locals.get(name))) for name in _NOTED])


def is_unmoved(noted: bytes) -> bool:
    """True also if the hub cannot be reached, since the code would then use the files it has."""
    verdict = _verdicts.get(noted)
    if verdict is None:
        fields = msgspec.msgpack.decode(noted, type=tuple[bytes, bytes, bytes])
        verdict = _ask(*map(os.fsdecode, fields))
        _verdicts[noted] = verdict
    return verdict


def _ask(folder: str, branch: str, commit: str) -> bool:
    kind, _, name = os.path.basename(folder).partition("s--")
    try:
        from huggingface_hub import HfApi

        name = name.replace("--", "/")
        found = HfApi().repo_info(name, revision=branch, repo_type=kind, timeout=_PATIENCE)
    except Exception as error:  # its HTTP libraries' errors have no narrower base class in common
        return getattr(getattr(error, "response", None), "status_code", None) not in _CLOSED
    return found.sha == commit
