"""Who takes part, and what each one's cells include."""

import importlib.metadata
from dataclasses import dataclass

import shmtensor

OURS = "shmtensor"


@dataclass(frozen=True)
class Entrant:
    title: str
    code: str  # a class, under `contestants`
    distributions: tuple[str, ...]
    publish: str
    get: str

    def missing(self) -> list[str]:
        return [name for name in self.distributions if not version_of(name)]


def version_of(distribution: str) -> str | None:
    if distribution == OURS:
        return shmtensor.__version__
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


_TORCH_PUBLISH = "`share_memory_()` on each tensor"
_TORCH_GET = "the sender's pickling, which it repeats for each worker, and the worker's unpickling"

ROSTER = {
    OURS: Entrant(
        "shmtensor",
        "ours:Shmtensor",
        (OURS,),
        "`put` or `put_many`, into new memory",
        "`get` or `get_many` of new versions, whose keys and shapes the worker has met before",
    ),
    "safetensors": Entrant(
        "safetensors",
        "safetensors_files:Safetensors",
        ("safetensors",),
        "`save_file` to the temporary folder, with no fsync",
        "`load_file`, which maps the cached file",
    ),
    "torch-fd": Entrant(
        "torch file_descriptor",
        "torch_sharing:FileDescriptor",
        ("torch",),
        _TORCH_PUBLISH,
        _TORCH_GET,
    ),
    "torch-fs": Entrant(
        "torch file_system", "torch_sharing:FileSystem", ("torch",), _TORCH_PUBLISH, _TORCH_GET
    ),
    "ray": Entrant(
        "Ray",
        "ray_store:Ray",
        ("ray",),
        "`ray.put`, with `RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=1`, into a store that it reuses",
        "one `ray.get` for all entries, in an actor that already has the references",
    ),
    "vineyard": Entrant(
        "Vineyard",
        "vineyard_store:Vineyard",
        ("vineyard", "vineyard-ml"),
        "`put` in its `torch_context`, into a store that it reuses",
        "`get` by object id, in its `torch_context`",
    ),
}
