"""Prometheus metrics. The loop copies numbers in, so the HTTP thread never touches the store.

No label holds a name: there may be any number of them, and the port has no access control.
"""

from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from shmtensor._tree.devices import HOST
from shmtensor._wire.entry import State, Stats, saved_bytes
from shmtensor.errors import ShmTensorError
from shmtensord.state import reports
from shmtensord.state.followers import Followers, Standing, standing
from shmtensord.state.store import Store

# The fields of `Stats` that each have a gauge, with its help text.
_TOTALS = {
    "max_bytes": "The quota for host memory.",
    "disk_bytes": "What entries with the strategy disk take there.",
    "retired_bytes": "Memory that only deleted or replaced versions use.",
    "pending_bytes": "Memory reserved for versions that are being published.",
    "num_entries": "Names that have a current version.",
    "num_leases": "Leases, on versions in any state.",
    "num_connections": "Connected clients.",
}
_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)


class Metrics:
    """The gauges and counters, and an HTTP server that serves them from a thread of its own."""

    def __init__(self, host: str, port: int) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"shmtensor_{name}", help, labels, registry=registry)

        self._totals = {key: gauge(key.removeprefix("num_"), help) for key, help in _TOTALS.items()}
        self._used = gauge("used_bytes", "Memory in use, each segment once.", "device")
        self._devices = {HOST}  # all that were ever used, so that an empty one reads 0
        self._saved = gauge("saved_bytes", "What a private copy for each holder would add.")
        self._versions = gauge("versions", "Versions, by state.", "state")
        self._followers = gauge("followers", "Followers: current, lagging or stuck.", "state")
        self._errors = Counter(
            "shmtensor_errors", "Refused or failed requests.", ["op", "error"], registry=registry
        )
        self._fallbacks = Counter(
            "shmtensor_fallbacks", "Models that `run` could not share.", registry=registry
        )
        self._fallbacks_counted = 0
        self._seconds = Histogram(
            "shmtensor_request_seconds",
            "The time that requests took in the daemon.",
            ["op"],
            buckets=_BUCKETS,
            registry=registry,
        )
        try:
            self._server, _ = prometheus_client.start_http_server(port, host, registry)
        except (OSError, OverflowError, UnicodeError) as error:
            raise ShmTensorError(
                f"cannot serve metrics on {host}:{port}: {error}; choose another with --metrics"
            ) from error

    def update(self, store: Store, stats: Stats) -> None:
        """Set every gauge. The daemon's loop calls this about once a second."""
        for key, gauge in self._totals.items():
            gauge.set(getattr(stats, key))
        self._devices.update(stats.bytes_by_device)
        for device in self._devices:
            self._used.labels(device).set(stats.bytes_by_device.get(device, 0))
        for state in get_args(State):
            self._versions.labels(state).set(store.accounts.states.get(state, 0))
        self._saved.set(_total_saved(store))

    def update_followers(self, store: Store, followers: Followers) -> None:
        counts = dict.fromkeys(get_args(Standing), 0)
        for key in followers.names():
            version = store.current.get(key)
            current = version.record if version else None
            for status in followers.of(key, current):
                counts[standing(status, current)] += 1
        for state, count in counts.items():
            self._followers.labels(state).set(count)

    def count(self, op: str, error: str | None, seconds: float, fallbacks: int) -> None:
        """Note one answered request. `error` is the name of its error's class, if it failed.

        `fallbacks` is how many have been reported in all, by this request and the earlier ones.
        """
        if fallbacks > self._fallbacks_counted:
            self._fallbacks.inc(fallbacks - self._fallbacks_counted)
            self._fallbacks_counted = fallbacks
        self._seconds.labels(op).observe(seconds)
        if error:
            self._errors.labels(op, error).inc()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _total_saved(store: Store) -> int:
    """The figure that `shmtensor-ctl top` shows, over the versions of every user."""
    total = 0
    for version in {lease.version for lease in store.leases.values()}:
        record = version.record
        if record.terms.part_of in store.versions:  # a queue's items, which count as the queue
            continue
        kind = record.terms.kind
        # A cache grows, so its size has to be added up. A report does that, but making one for
        # every tree as well would hold up the daemon's loop.
        nbytes = record.nbytes if kind == "tree" else reports.entry(store, version).nbytes
        pids = {lease.peer.id: lease.peer.pid for lease in version.leases.values()}
        total += saved_bytes(kind, nbytes, list(pids.values()))
    return total
