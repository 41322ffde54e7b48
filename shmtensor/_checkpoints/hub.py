"""Hugging Face model ids, fetched into huggingface_hub's own cache.

huggingface_hub is optional and slow to import, so it is imported only where it is used.
"""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shmtensor._checkpoints import folders, ranks, shards
from shmtensor._checkpoints.contents import ReadRequest
from shmtensor._checkpoints.files import DiskFile, unreadable
from shmtensor.errors import CheckpointError

SCHEME = "hf://"
_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (*folders.SUFFIXES, "json", "gguf", "onnx", "distcp", "zip", "tar", "pkl", "jit")
_DOWNLOADS = 8
# Seconds to wait for the hub's first answer. This is short because what looks like a model id may
# be only a mistyped path, and that error should come quickly.
_PATIENCE = 4.0


def may_be_id(text: str) -> bool:
    """Whether text that names no file could be a model id, and not a mistake in a path."""
    first, _, _ = text.partition("/")
    is_file_name = text.lower().endswith(tuple(f".{suffix}" for suffix in _FILE_SUFFIXES))
    return bool(_ID.fullmatch(text)) and not is_file_name and not Path(first).exists()


def cached(model_id: str, revision: str | None) -> Path | None:
    """The model's folder in the cache, which may hold only some of its files."""
    try:
        from huggingface_hub import snapshot_download

        # It refuses a cached copy that lacks any of the files asked for, and we download only the
        # chosen weights. Asking for no files at all makes it accept whatever is there.
        folder = snapshot_download(
            model_id, revision=revision or None, local_files_only=True, allow_patterns=[]
        )
    except (ImportError, OSError, ValueError):  # not installed, not cached, or not a valid id
        return None
    return Path(folder)


class Download(NamedTuple):
    """Where a model's chosen files are in the cache."""

    folder: Path
    listing: list[str] | None  # all the model's files, unless the hub could not be asked
    warnings: list[str]


def download(model_id: str, request: ReadRequest) -> Download:
    """Download only the weight files that `request` chooses, and none of the model's others."""
    try:
        import huggingface_hub
    except ImportError:
        cause = "there is no such file or folder, and a model id needs huggingface_hub"
        raise unreadable(
            model_id, cause, "check the path, or pip install 'shmtensor[hf]'"
        ) from None
    try:
        info = _model_info(model_id, request.revision)
    except Exception as error:
        # Releases of huggingface_hub use different HTTP libraries, whose errors have no narrower
        # base class in common.
        folder = cached(model_id, request.revision) if _is_temporary(error) else None
        if folder:
            warning = f"using the cached copy of {model_id}, as the hub gave {_reason(error)}"
            offline = huggingface_hub.constants.HF_HUB_OFFLINE
            return Download(folder, None, [] if offline else [warning])
        raise _failed(
            model_id, "there is no such file or folder, and as a model id", error
        ) from error

    def fetch(names: list[str]) -> Path:
        """Download these files, and return the model's folder in the cache.

        `snapshot_download` could do this, but it draws a progress bar even when stderr is a log.
        """
        one = partial(huggingface_hub.hf_hub_download, model_id, revision=info.sha)
        try:
            with ThreadPoolExecutor(_DOWNLOADS) as pool:
                first, *_ = pool.map(one, names)
        except Exception as error:
            raise _failed(model_id, "its download failed, and", error) from error
        folder = Path(str(first)).parents[names[0].count("/")]
        _note_branch(folder, request.revision or "main")
        return folder

    listing = [sibling.rfilename for sibling in info.siblings or ()]

    def fetch_one(name: str) -> Path:
        return fetch([name]) / name

    pieces = folders.rank_files(listing, request, fetch_one)
    if pieces:
        return Download(fetch([*pieces, *{ranks.INDEX}.intersection(listing)]), listing, [])
    chosen = folders.choose(model_id, listing, request, fetch_one).files
    paths = {Path(at, name): at for at, names in chosen.items() for name in names}
    folder = fetch([*map(str, paths), *{folders.PIPELINE_INDEX}.intersection(listing)])
    # Only an index can say which shards belong to it, so those are fetched after it.
    for index in (path for path in paths if path.suffix == ".json"):
        names = set(shards.weight_map(DiskFile(folder / index)).values())
        fetch([str(Path(paths[index], name)) for name in sorted(names)])
    return Download(folder, listing, [])


def _note_branch(snapshot: Path, branch: str) -> None:
    """Note in the cache that the branch is at this snapshot's commit, so that it is found offline.

    huggingface_hub notes that only for a file that was asked for by its branch. We ask by commit,
    so that all the files come from the same one.
    """
    if branch == snapshot.name:  # the revision is itself a commit
        return
    note = snapshot.parents[1] / "refs" / branch
    with contextlib.suppress(OSError):  # the cache may be read-only
        note.parent.mkdir(exist_ok=True, parents=True)
        note.write_text(snapshot.name)


def _model_info(model_id: str, revision: str | None) -> Any:
    """Ask the hub for the model's commit and its list of files.

    `model_info` never tries again. If the hub is busy (status 429), `http_backoff` waits until it
    answers, and then we ask once more.
    """
    from huggingface_hub import HfApi, utils

    ask = partial(HfApi().model_info, model_id, revision=revision, timeout=_PATIENCE)
    try:
        return ask()
    except OSError as error:
        if _status(error) != 429:
            raise
        url = str(error.response.url)  # type: ignore[attr-defined]
        utils.http_backoff("GET", url, headers=utils.build_hf_headers(), retry_on_status_codes=429)
        return ask()


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, if the hub answered at all."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_temporary(error: Exception) -> bool:
    """False if the hub has said that the model or the revision is gone, or closed to this user."""
    return _status(error) not in (401, 403, 404)


def _reason(error: Exception) -> str:
    """An error as one short line."""
    status = f" (HTTP status {_status(error)})" if _status(error) else ""
    return f"{type(error).__name__}{status}: {' '.join(str(error).split()):.300}"


def _failed(model_id: str, what: str, error: Exception) -> CheckpointError:
    cure = "check the spelling, the revision and the network, and 'hf auth login' if it is private"
    return unreadable(model_id, f"{what} the hub gave {_reason(error)}", cure)
