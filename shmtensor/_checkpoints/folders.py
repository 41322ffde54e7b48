"""Which of a folder's files are the checkpoint.

The choice goes by file names and config.json alone, so it also works on the hub's listing of a
model, before any weights are downloaded.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from shmtensor._checkpoints import ranks, shards
from shmtensor._checkpoints.contents import ReadRequest
from shmtensor._checkpoints.files import blaming, some, unreadable

PIPELINE_INDEX = "model_index.json"
SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt", "npz", "npy")

# The names that each library looks for, in its own order. transformers takes a whole file before an
# index, and diffusers does the opposite.
_TRANSFORMERS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
_WEIGHTS_FIELD = "transformers_weights"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")  # best first
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
# The name of a file of weights, or of an index. Releases of the libraries have put a variant such
# as 'fp16' in four places, each of which has a group here:
#
#   early    model.fp16.safetensors, model.fp16-00001-of-00002.safetensors
#   middle   model-00001-of-00002.fp16.safetensors
#   old      model.safetensors.fp16.index.json
#   late     model.safetensors.index.fp16.json
#
# An early variant is looked for only after a known stem, since 'sd-v1.5.safetensors' has none.
_NAME = re.compile(
    rf"(?P<stem>(?P<known>{'|'.join(_STEMS)})|[^./][^/]*?)"
    r"(?(known)(?:\.safetensors|\.(?P<early>[^/]+?))??)"
    r"(?:(?(known)[-_.]|-)(?P<number>\d+)-of-(?P<total>\d+)(?:\.(?P<middle>\w+))?)?"
    rf"\.(?P<suffix>{'|'.join(SUFFIXES)})"
    r"(?P<index>(?:\.(?P<old>\w+))?\.index(?:\.(?P<late>[^/]+))?\.json)?",
    re.IGNORECASE,
)

# Gives the path on disk of one of the listed files, downloading it first if need be.
Fetch = Callable[[str], Path]


class Choice(NamedTuple):
    """The files to read for each component, keyed by the component's subfolder.

    Only a diffusers pipeline has components. Any other folder has a single key, ''. Each list is
    one whole file, or one index, or else all the shards that names such as '00001-of-00003' imply,
    whether or not they are there.
    """

    files: dict[str, list[str]]
    warnings: list[str]


class _Family(NamedTuple):
    """What the files of one saved model have in common: a whole file, or shards and an index."""

    stem: str
    suffix: str
    variant: str | None

    @property
    def is_usual(self) -> bool:
        """Whether transformers, diffusers or PEFT writes files with such names."""
        return self.stem in _STEMS and self.suffix in SUFFIXES[:2]


_Families = dict[_Family, list[re.Match[str]]]


class ModelConfig(NamedTuple):
    """What a model's config.json says about its weights."""

    weights: str | None = None
    is_diffusers: bool = False
    is_transformers: bool = False
    warning: str | None = None


def choose(source: object, names: Collection[str], request: ReadRequest, fetch: Fetch) -> Choice:
    """Choose the files to read from `names`, which are paths relative to the folder.

    For each component, the first of these wins: the file that its config.json names, the name that
    transformers or diffusers would take, or the only checkpoint that is there. `source` is what
    messages call the folder.
    """
    families = {folder: _families(_inside(folder, names)) for folder in {"", *_subfolders(names)}}
    parts = sorted(folder for folder, found in families.items() if folder and found)
    is_pipeline = bool(parts) and PIPELINE_INDEX in names
    folders = parts if is_pipeline else [""]
    variant = request.variant
    choice = Choice({}, [])
    anywhere = {family.variant for folder in folders for family in families[folder]}
    for folder in [at for at in folders if at == request.component] or folders:
        where = f"{source}/{folder}" if folder else source
        config = config_of(folder, names, fetch)
        if config.warning:
            choice.warnings.append(config.warning)
        if config.weights:
            choice.files[folder] = [config.weights]
            if variant:
                choice.warnings.append(
                    f"the config of {where} names {config.weights!r}, so variant is ignored"
                )
            continue
        if not families[folder]:
            cure = f"name one of its subfolders: {some(parts)}" if parts else "check the path"
            raise unreadable(source, "it holds no safetensors, torch or NumPy weights", cure)
        own = _variant_to_read(where, families[folder], variant, anywhere)
        candidates = {key: found for key, found in families[folder].items() if key.variant == own}
        standard = _standard(_inside(folder, names), own, config)
        files = standard[:1] or _best(where, candidates)
        choice.files[folder] = files
        choice.warnings.extend(_doubts(where, files, candidates, is_standard=bool(standard)))
    return choice


def _variant_to_read(
    where: object, families: _Families, wanted: str | None, anywhere: set[str | None]
) -> str | None:
    """The variant to take from one folder, where None means the plain weights.

    `anywhere` has the variants of all the components. As in diffusers, a component that lacks the
    wanted one keeps its plain weights, provided that some other component has it.
    """
    offered = {family.variant for family in families}
    own = wanted if wanted in offered or wanted not in anywhere else None
    if own not in offered:
        cause = f"it has no variant {wanted!r}" if wanted else "it holds only variants"
        others = some(sorted(filter(None, offered)))
        cure = f"set variant to one of {others}" if others else "leave that option out"
        raise unreadable(where, cause, cure)
    return own


def has_model(names: Collection[str], variant: str | None, fetch: Fetch) -> bool:
    """Whether transformers or diffusers would find weights at the top of the folder."""
    config = config_of("", names, fetch)
    return bool(config.weights or _standard(names, variant, config))


def rank_files(names: Collection[str], request: ReadRequest, fetch: Fetch) -> list[str]:
    """The files of a distributed checkpoint, unless the folder has a model of another save.

    An index does not count as one, since torch makes that from the ranks' files.
    """
    pieces = ranks.files_among(names)
    others = [name for name in names if ".index." not in name]
    is_other = pieces and not request.num_ranks and has_model(others, request.variant, fetch)
    return [] if is_other else pieces


def extra_modules(names: Collection[str]) -> list[str]:
    """The subfolders in which sentence-transformers keeps weights beside the main model's."""
    numbered = [folder for folder in _subfolders(names) if re.fullmatch(r"\d+_\w+", folder)]
    return [folder for folder in numbered if _families(_inside(folder, names))]


def _subfolders(names: Iterable[str]) -> list[str]:
    return sorted({name.partition("/")[0] for name in names if "/" in name})


def _inside(folder: str, names: Iterable[str]) -> list[str]:
    """The names of the files directly in `folder`, which is '' for the top."""
    places = (name.rpartition("/") for name in names)
    return sorted(name for parent, _, name in places if parent == folder)


def config_of(folder: str, names: Collection[str], fetch: Fetch) -> ModelConfig:
    """Read the folder's config.json, in any letter case, if it has one."""
    spellings = [name for name in _inside(folder, names) if name.lower() == "config.json"]
    if not spellings:
        return ModelConfig()
    path = fetch(str(PurePosixPath(folder, max(spellings))))  # lower case sorts last
    fields, fault = _config_fields(path)
    if fault:
        return ModelConfig(warning=f"{path} was ignored, as {fault}")
    named = fields.get(_WEIGHTS_FIELD)
    if named is None:
        return ModelConfig(None, "_diffusers_version" in fields, "model_type" in fields)
    if shards.stays_inside(named):
        named = str(PurePosixPath(named))
        if str(PurePosixPath(folder, named)) in names or (path.parent / named).is_file():
            return ModelConfig(named)
    cause = f"its {_WEIGHTS_FIELD!r} is {named!r}, which is not a file in its folder"
    raise unreadable(path, cause, "correct or remove that field, or add the file")


def _config_fields(path: Path) -> tuple[dict[str, Any], str | None]:
    """A config's fields, or else why it has none.

    Few configs name the weights, so a broken one stops the load only if it seems to.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        return {}, f"it cannot be read ({error.strerror})"
    with blaming(path):
        try:
            fields = json.loads(data)
        except ValueError as error:
            fault = f"it is not valid JSON ({error})"
            if _WEIGHTS_FIELD.encode() in data.replace(b"\0", b""):  # UTF-16 pads it with zeros
                cure = "correct it and save it as UTF-8, or name the weights' file"
                raise unreadable(path, fault, cure) from None
            return {}, fault
    if not isinstance(fields, dict):
        return {}, "it is not a JSON object"
    if _WEIGHTS_FIELD not in fields and _WEIGHTS_FIELD in map(str.lower, fields):
        return {}, f"its {_WEIGHTS_FIELD!r} is not in lower case"
    return fields, None


def _standard(names: Collection[str], variant: str | None, config: ModelConfig) -> list[str]:
    """The names that transformers or diffusers would take, best first."""
    order = _DIFFUSERS + _TRANSFORMERS if config.is_diffusers else _TRANSFORMERS + _DIFFUSERS
    wanted = [f".{variant}.".join(name.rsplit(".", 1)) if variant else name for name in order]
    return [name for name in wanted if name in names]


def _families(names: Iterable[str]) -> _Families:
    """Group the files of weights by the save that they belong to, without a trainer's state."""
    found: _Families = {}
    for name in names:
        match = _NAME.fullmatch(name)
        if match and not name.lower().startswith(_TRAINER_STATE):
            variant = match["early"] or match["middle"] or match["old"] or match["late"]
            stem = match["stem"].lower() if match["known"] else match["stem"]
            found.setdefault(_Family(stem, match["suffix"].lower(), variant), []).append(match)
    return found


def _best(where: object, families: _Families) -> list[str]:
    """The checkpoint of a folder in which neither library would find one."""
    usual = [family for family in families if family.is_usual]
    if not usual and len({family.stem for family in families}) > 1:
        names = some(matches[0].string for matches in families.values())
        raise unreadable(where, f"it holds several checkpoints: {names}", "name one of them")
    best = min(
        usual or families,
        key=lambda key: (_STEMS.index(key.stem) if usual else 0, SUFFIXES.index(key.suffix)),
    )
    # If there is both a whole file and an index, take the whole file, as transformers does.
    for match in sorted(families[best], key=lambda match: bool(match["index"])):
        if not match["number"]:
            return [match.string]
    return _series(where, families[best])


def _series(where: object, found: Sequence[re.Match[str]]) -> list[str]:
    """Every shard that should be there, going by the numbers of those that are."""
    saves = {int(match["total"]): match.string for match in found}
    if len(saves) > 1:
        cause = f"it mixes the shards of several saves: {some(saves.values())}"
        raise unreadable(where, cause, "remove the stale ones")
    (total,) = saves
    first = found[0]
    present: dict[int, str] = {}
    for match in found:
        number = int(match["number"])
        if number > total or number in present:
            cause = f"{match.string!r} is one shard too many for a save of {total}"
            raise unreadable(where, cause, "remove the stale ones")
        present[number] = match.string
    # Some tools count from 0, and then the "total" is either the count or the last number.
    start = min(*present, 1)
    last = max(*present, start + min(total, 99_999) - 1)
    before = first.string[: first.start("number")]
    after = first.string[first.end("number") :]
    width = len(first["number"])
    return [present.get(n, f"{before}{n:0{width}}{after}") for n in range(start, last + 1)]


def _doubts(where: object, files: list[str], families: _Families, is_standard: bool) -> list[str]:
    """Warnings for a choice that may not be what the user means."""
    own, match = next(
        (family, match)
        for family, matches in families.items()
        for match in matches
        if match.string in files
    )
    warnings = []
    passed_over = [
        other.string
        for family, matches in families.items()
        # Published models often carry copies in other formats and under other names. Those are
        # not worth a warning, unless the choice was only a guess.
        if not is_standard or (family.is_usual and family.suffix in (own.suffix, "safetensors"))
        for other in matches
        if not (other["index"] or other.string in files or (match["index"] and _is_shard(other)))
    ]
    if is_standard and own.suffix != "bin":
        # An adapter is no copy of the model, so it is worth a warning in this format too.
        passed_over += [
            matches[0].string
            for family, matches in families.items()
            if family.stem == "adapter_model" and family.suffix == "bin"
        ]
    if passed_over:
        warnings.append(f"read {some(files, 1)} in {where}, and not {some(passed_over)}")
    if match["number"] and len(files) == int(match["total"]) and int(match["number"]) == 0:
        warnings.append(
            f"the shards in {where} count from 0 and have no index, so they cannot show whether "
            f"one numbered {len(files)} is missing"
        )
    return warnings


def _is_shard(match: re.Match[str]) -> bool:
    """Whether the name has a number that fits its total, as in '00002-of-00003'."""
    return bool(match["number"]) and int(match["number"]) <= int(match["total"])
