"""Ray's object store, with actors as the workers.

By default Ray contacts outside addresses: it reports usage, and asks cloud metadata services where
it runs. So it starts only where there is no network, and with those switched off as well.
"""

import os
from collections.abc import Callable
from typing import Any

from benchmarks.peers import isolation
from benchmarks.peers.contestants import Contestant
from benchmarks.peers.tensors import Entries


class Ray(Contestant):
    def serve(self) -> None:
        isolation.require_loopback_only()
        home = self.folder / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=str(home),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_ENABLE_ZERO_COPY_TORCH_TENSORS="1",
        )
        self.connect()
        self._ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")

    def connect(self) -> None:
        # A call into Ray starts it with its defaults, if it is not running.
        isolation.require_loopback_only()
        import ray  # not before now, since it reads the environment as it is imported

        self._ray = ray

    def start_worker(self, build: Callable[..., object], *arguments: object) -> "Actor":
        return Actor(self._ray, build, arguments)

    def publish(self, entries: Entries) -> list[Any]:
        return [self._ray.put(entry) for entry in entries]

    def get(self, message: list[Any]) -> Entries:
        entries: Entries = self._ray.get(message)
        return entries


class Actor:
    def __init__(
        self, ray: Any, build: Callable[..., object], arguments: tuple[object, ...]
    ) -> None:
        self._ray = ray
        self._actor = ray.remote(build).remote(*arguments)

    def call(self, method: str, *arguments: object) -> Any:
        return self._ray.get(getattr(self._actor, method).remote(*arguments))

    def stop(self) -> None:
        self._ray.kill(self._actor)
