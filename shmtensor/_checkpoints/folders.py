"""Which of a folder's files are the checkpoint.

The choice goes by file names alone, so it also works on the hub's listing of a model, before
anything is downloaded.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shmtensor._checkpoints.contents import ReadRequest
from shmtensor._checkpoints.files import some, unreadable

PIPELINE_INDEX = "model_index.json"
SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt", "npz", "npy")

_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")  # best first
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_NAME = re.compile(
    rf"(?P<stem>(?P<known>{'|'.join(_STEMS)})|[^./][^/]*?)"
    r"(?(known)(?:\.(?P<early>[\w.-]+?))??)"
    r"(?:-(?P<number>\d+)-of-(?P<total>\d+)(?:\.(?P<middle>\w+))?)?"
    rf"\.(?P<suffix>{'|'.join(SUFFIXES)})"
    r"(?P<index>(?:\.(?P<old>\w+))?\.index(?:\.(?P<late>[\w.-]+))?\.json)?"
)


class _Family(NamedTuple):
    stem: str
    suffix: str
    variant: str | None


def choose(source: object, names: Collection[str], request: ReadRequest) -> dict[str, list[str]]:
    """The files to read for each component, keyed by the component's subfolder.

    Only a diffusers pipeline has components. Any other folder gives a single key, ''. Each list is
    one whole file, or one index, or else all the shards that names such as '00001-of-00003' imply,
    whether or not they are there.
    """
    folders: dict[str, list[str]] = {}
    for folder, _, name in (name.rpartition("/") for name in sorted(names)):
        folders.setdefault(folder, []).append(name)
    families = {folder: _families(listed) for folder, listed in folders.items()}
    parts = [at for at, found in families.items() if at and "/" not in at and found]
    if not (parts and PIPELINE_INDEX in names):
        if not families.get(""):
            cure = f"name one of its subfolders: {some(parts)}" if parts else "check the path"
            raise unreadable(source, "it holds no safetensors, torch or NumPy weights", cure)
        parts = [""]

    variant, chosen = request.variant, {}
    anywhere = {family.variant for folder in parts for family in families[folder]}
    for folder in [at for at in parts if at == request.component] or parts:
        offered = {family.variant for family in families[folder]}
        # As in diffusers, a component that lacks the variant keeps its plain weights.
        own = variant if variant in offered or variant not in anywhere else None
        where = f"{source}/{folder}" if folder else source
        if own not in offered:
            cause = f"it has no variant {variant!r}" if variant else "it holds only variants"
            others = some(sorted(filter(None, offered)))
            cure = f"set variant to one of {others}" if others else "leave that option out"
            raise unreadable(where, cause, cure)
        candidates = {key: found for key, found in families[folder].items() if key.variant == own}
        chosen[folder] = _best(where, candidates)
    return chosen


def extra_modules(names: Collection[str]) -> list[str]:
    """The subfolders in which sentence-transformers keeps weights beside the main model's."""
    places = [name.partition("/") for name in sorted(names) if re.match(r"\d+_\w+/", name)]
    return list(dict.fromkeys(folder for folder, _, name in places if _families([name])))


def _families(names: Iterable[str]) -> dict[_Family, list[re.Match[str]]]:
    found: dict[_Family, list[re.Match[str]]] = {}
    for name in names:
        if (match := _NAME.fullmatch(name)) and not name.startswith(_TRAINER_STATE):
            variant = match["early"] or match["middle"] or match["old"] or match["late"]
            found.setdefault(_Family(match["stem"], match["suffix"], variant), []).append(match)
    return found


def _best(where: object, families: dict[_Family, list[re.Match[str]]]) -> list[str]:
    standard = [key for key in families if key.stem in _STEMS and key.suffix in SUFFIXES[:2]]
    if not standard and len({family.stem for family in families}) > 1:
        names = some(matches[0].string for matches in families.values())
        raise unreadable(where, f"it holds several checkpoints: {names}", "name one of them")
    best = min(
        standard or families,
        key=lambda key: (_STEMS.index(key.stem) if standard else 0, SUFFIXES.index(key.suffix)),
    )
    # If there is both a whole file and an index, take the whole file, as transformers does.
    for match in sorted(families[best], key=lambda match: bool(match["index"])):
        if not match["number"]:
            return [match.string]
    if len({match["total"] for match in families[best]}) > 1:
        raise unreadable(where, "it mixes the shards of several saves", "remove the stale ones")
    first = families[best][0]
    before, after = first.string[: first.start("number")], first.string[first.end("number") :]
    start, total = min(int(first["number"]), 1), min(int(first["total"]), 99_999)
    return [f"{before}{n:0{len(first['number'])}}{after}" for n in range(start, start + total)]
