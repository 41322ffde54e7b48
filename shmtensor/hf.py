"""transformers' and diffusers' `from_pretrained`, with one copy of the weights for the machine."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeVar, overload

import torch

from shmtensor._hf import interception, patching, revisions
from shmtensor._hf.destinations import IDLE_TTL, Destination
from shmtensor._hf.interception import Load
from shmtensor._hf.sharing import SharedLoad
from shmtensor._models import interning
from shmtensor._models.torch import modules
from shmtensor._wire.limits import Strategy
from shmtensor.client import Client, connect, unshared

try:
    from shmtensor._hf import transformers_models
except ImportError as error:
    raise ImportError("shmtensor.hf needs transformers: install the 'hf' extra") from error

__all__ = ["from_pretrained", "patch"]

M = TypeVar("M", bound=torch.nn.Module)


def patch(client: Client | None = None, *, gpu: bool = False) -> AbstractContextManager[object]:
    """From now on, transformers' and diffusers' own `from_pretrained` share their weights.

    In a `with` statement, that lasts until its end. A model that cannot be shared is loaded as
    usual, with a warning that says why. A load onto a GPU is shared only with `gpu`, since its
    weights are read-only there. Each gets a private copy before a torch operation writes to it, but
    a write through a bare address, as by a Triton kernel, ends the process's use of the GPU.
    """
    return patching.patch(client, gpu=gpu)


@overload
def from_pretrained(
    model_class: type[M],
    model_id_or_path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    entry: str | None = None,
    strategy: Strategy | None = None,
    idle_ttl: float | EllipsisType | None = ...,
    readers: str | int | None = None,
    keep: int | None = None,
    **kwargs: Any,
) -> M: ...
@overload  # a pipeline, or an Auto class, which picks the model's class from its config
def from_pretrained(
    model_class: type[object],
    model_id_or_path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    entry: str | None = None,
    strategy: Strategy | None = None,
    idle_ttl: float | EllipsisType | None = ...,
    readers: str | int | None = None,
    keep: int | None = None,
    **kwargs: Any,
) -> Any: ...
def from_pretrained(
    model_class: Any,
    model_id_or_path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    entry: str | None = None,
    strategy: Strategy | None = None,
    idle_ttl: float | EllipsisType | None = ...,
    readers: str | int | None = None,
    keep: int | None = None,
    **kwargs: Any,
) -> Any:
    """As `model_class.from_pretrained`. The first caller loads, and every caller shares.

    Args:
        model_class: A class of transformers or diffusers, or any other that loads a model, such
            as `SentenceTransformer`. If it has no `from_pretrained`, it is called instead.
        client: By default, `shmtensor.connect()`.
        entry: The entry's name. By default it is made from the model and the arguments.
        strategy: As for `Client.put`. With "disk", the model is converted once for good.
        idle_ttl: The entry is a cache, which is evictable, and goes after this many seconds with
            no holder. With None, it stays until it is deleted. The default is an hour, or with
            `strategy="disk"`, None.
        readers: As for `Client.put`.
        keep: As for `Client.put`.
        kwargs: Those of the class, and `device`.
    """
    source = os.fspath(model_id_or_path)
    if isinstance(idle_ttl, EllipsisType):
        idle_ttl = None if strategy == "disk" else IDLE_TTL
    put = {"strategy": strategy, "idle_ttl": idle_ttl, "readers": readers, "keep": keep}
    interception.install()  # first, or we would look up the method that it replaces
    loader = getattr(model_class, "from_pretrained", model_class)
    device = None if loader is model_class else kwargs.pop("device", None)
    to = Destination(client or connect(), entry, device, put)
    shared: list[Load] = []

    def destination(part: str) -> Destination:
        """A pipeline has several models, and each needs a name."""
        is_part = bool(shared) or hasattr(model_class, "components")
        return replace(to, entry=f"{entry}/{part}" if entry and is_part else entry)

    def share(load: Load) -> Any:
        part = Path(load.source or "", load.kwargs.get("subfolder") or "").name
        model = SharedLoad(load, destination(part)).model()
        shared.append(load)
        return model

    with interception.handled_by(share):
        given = source if loader is model_class else model_id_or_path  # a model may record it
        result = loader(given, **kwargs | _pinned(model_class, source, kwargs))
    parts = result if isinstance(result, torch.nn.Module) else getattr(result, "components", result)
    # The class may have added layers that no `from_pretrained` loaded. What is private on a GPU
    # stays so, since the model may write to it.
    named = {name: each for name, each in modules.named_tensors(parts).items() if not each.is_cuda}
    interning.intern(to.client.connection, [named[name] for name in unshared(named)])
    return result


def _pinned(model_class: type, source: str, kwargs: dict[str, Any]) -> dict[str, str]:
    """An Auto class fetches remote code before we see the load, so its commit is fixed first."""
    is_remote = kwargs.get("trust_remote_code") and not os.path.exists(source)
    if not (is_remote and model_class.__module__.startswith("transformers.")):
        return {}
    load = Load("transformers", model_class, source, (), kwargs, model_class)
    if transformers_models.needs_own_load(load):  # an adapter's commit means nothing to its base
        return {}
    return {"revision": revisions.commit_of(transformers_models.fetch(load), source)}
