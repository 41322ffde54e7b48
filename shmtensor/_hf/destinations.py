"""Where a load's weights are published, and what is there already."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from shmtensor._entries import publish
from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import device_name, terms_of
from shmtensor._hf import progress
from shmtensor._models import weights
from shmtensor._session.holds import Grant
from shmtensor._tree.devices import is_gpu
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor.client import Client
from shmtensor.errors import InvalidRequestError

IDLE_TTL = 3600.0


@dataclass
class Destination:
    """Where shared weights go."""

    client: Client
    entry: str | None = None  # the name that the caller chose, if any
    device: object = None
    put: dict[str, Any] = field(default_factory=lambda: {"idle_ttl": IDLE_TTL})
    may_be_on_gpu: bool = True

    @property
    def needs_entry(self) -> bool:
        """Whether the caller has asked for something that interning does not offer."""
        has_options = any(self.put.get(key) is not None for key in ("strategy", "readers", "keep"))
        return bool(self.entry or has_options or self.put["idle_ttl"] is None or self.is_gpu)

    @property
    def is_gpu(self) -> bool:
        return is_gpu(device_name(self.device))

    @property
    def place(self) -> str | None:
        """The device, for an entry's name. Writable weights are not for those who want none."""
        name = device_name(self.device)
        return f"{name} cuda_ipc" if self.put.get("strategy") == "cuda_ipc" else name

    def get_or_build(
        self,
        name: str,
        metadata: dict[str, Any],
        fingerprint: str,
        build: Callable[[Draft], object],
        is_fresh: Callable[[Grant], bool] = lambda _: True,
    ) -> Grant:
        """Lease the deployed version, or the one with this fingerprint, which one caller builds.

        Raises `Stalled` if another caller is building it, and makes no progress.
        """
        is_cache = self.put["idle_ttl"] is not None
        terms = terms_of(name, metadata, device=self.device, evictable=is_cache, **self.put)
        terms.is_derived = True
        connection = self.client.connection

        def attempt(wait: float, working: progress.Working) -> Grant:
            def build_visibly(draft: Draft) -> None:
                with working():
                    build(draft)

            return publish.get_or_build(
                connection, terms, build_visibly, fingerprint, wait=wait, is_fresh=is_fresh
            )

        return progress.in_turn(connection, name, attempt)


def layouts_of(grant: Grant) -> list[Layout]:
    manifest = Manifest.decode(grant.reply.manifest)
    return [manifest.layouts[index] for index in manifest.view_layouts]


def main_dtype(layouts: Iterable[Layout]) -> str:
    """That of most floating values. A model may keep some buffers and layers in a wider one."""
    counts = Counter({"float32": 0})
    for layout in layouts:
        if "float" in layout.dtype:
            counts[layout.dtype] += math.prod(layout.shape)
    return counts.most_common(1)[0][0]


def other_deploy(name: str, grant: Grant, difference: str) -> InvalidRequestError:
    """End the lease on a deployed version that is not what the caller asked for, and say so."""
    weights.give_up(grant)
    return InvalidRequestError(
        f"the version that was deployed to {name!r} {difference}, and a load does not undo a "
        "deploy; ask for the model as it was deployed, or use another entry="
    )


def label_of(origin: str, model_class: type) -> str:
    """The readable start of an entry's name."""
    readable = f"{origin.lstrip('/')[-120:]}:{model_class.__name__[:80]}"
    return f"hf/{''.join(filter(str.isprintable, readable))}"
