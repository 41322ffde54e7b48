"""The serving process: it puts the daemon's parts together, runs the loop, and closes them."""

import gc
import logging
import math
import os
import select
import signal
import sys
import time
import weakref
from typing import TYPE_CHECKING

from shmtensor._items.queue.queue_layout import guard_from_old_producers
from shmtensor._os.handles import Handle
from shmtensor._wire.address import default_data_folder
from shmtensord.backends.file_system import folder_for
from shmtensord.backends.registry import Backends
from shmtensord.net import clock
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers, queues, republish
from shmtensord.net.listeners import Listeners
from shmtensord.net.loop import Loop
from shmtensord.net.peers import Peers
from shmtensord.net.permits import Permits
from shmtensord.net.router import Router
from shmtensord.recovery.fd_store import FdStore
from shmtensord.recovery.fingerprints import FingerprintFile
from shmtensord.recovery.journal import Journal
from shmtensord.service import preload
from shmtensord.service.config import Config, load
from shmtensord.service.manager import EXIT_CONFIGURATION, EXIT_RESTART, Manager
from shmtensord.service.supervisor import stop_signals
from shmtensord.state.limits import Limits
from shmtensord.state.model import Peer
from shmtensord.state.store import Store
from shmtensord.state.usage import DORMANT, FDS

if TYPE_CHECKING:
    from shmtensord.service.metrics import Metrics

log = logging.getLogger("shmtensord")

_TICK = 0.25  # seconds between rounds of housekeeping
_CHECKED_EACH_TICK = 64  # files on disk
# Walking all objects holds up every client, so only the new ones are collected at each tick.
_FULL_COLLECTION = 600.0


class Server:
    """One serving process. Making it recovers the entries that the one before it left.

    `passed` are the named fds that the service manager has kept for us.
    """

    def __init__(
        self,
        config: Config,
        manager: Manager,
        listeners: Listeners,
        passed: list[tuple[str, Handle]],
    ) -> None:
        self._config = config
        self._manager = manager
        self._listeners = listeners
        gc.disable()  # `_tick` collects
        # The loop waits this long for the GIL while a thread checks a manifest.
        sys.setswitchinterval(0.0002)
        self._next_full_collection = time.monotonic() + _FULL_COLLECTION
        self._status: int | None = None  # the exit status, once we are to stop
        self._idled_out = False
        for number in stop_signals():
            signal.signal(number, lambda *_: self._stop())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())

        epoll = select.epoll()
        # After a signal's handler, Python would go back to sleep in the poll. A byte in this pipe
        # ends the sleep. It is never read, since the only signals that we handle stop us.
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        epoll.register(woken, select.EPOLLIN)
        limits = Limits(
            config.max_bytes,
            config.max_entries,
            config.max_leases,
            manager.capacity,
            config.max_disk_bytes,
        )
        store = Store(limits, clock.to_unix, config.grace)
        backends = Backends(
            folder_for(config.shm_dir, config.address),
            config.data_dir or default_data_folder(config.address),
            listeners.folder,
            epoll,
            on_device_lost=lambda device: self._loop.on_device_lost(device),
        )
        journal = Journal(listeners.folder, store, backends, FdStore(manager, passed))
        journal.recover(time.monotonic(), require_data_folder=config.data_dir is not None)
        peers = Peers(
            listeners.side,
            epoll,
            max_connections=config.max_connections,
            admin_group=config.admin_group,
            default_strategy=config.strategy,
            other_fds=lambda: backends.num_fds,
            evict_fds=lambda count: self._context.evict(FDS, count),
            on_hang_up=self._on_hang_up,
        )
        self._metrics: Metrics | None = None
        self._next_metrics = 0.0
        if config.metrics:
            from shmtensord.service import metrics  # Prometheus's library is large

            self._metrics = metrics.Metrics(*config.metrics)
        router = Router(listeners, peers)
        self._context = Context(
            store,
            backends,
            journal,
            peers,
            router,
            Permits(store, backends),
            config.strategy,
            self._stop,
            self._restart,
            on_deleted=republish.note_end,
        )
        self._queue_guards = weakref.WeakKeyDictionary(
            (version, guard_from_old_producers(containers.fds_of(self._context, version)[0]))
            for version in store.versions.values()
            if version.record.terms.kind == "queue"
        )
        FingerprintFile(journal.state_folder, self._context.followers.lineage)
        self._loop: Loop = Loop(
            self._context, epoll, self._metrics.count if self._metrics else None
        )
        self._preload = preload.start(config)

    def run(self) -> int:
        """Serve until a signal, a shutdown request or the idle timeout. Returns the exit status."""
        next_tick = last_tick = time.monotonic()
        served = 0.0  # for how many seconds we have been answering
        while self._status is None:
            now = time.monotonic()
            if now >= next_tick:
                # A late tick means that we were stopped or busy, and holders could not reach us.
                served += min(now - last_tick, _TICK)
                last_tick = now
                next_tick = now + _TICK
                self._context.permits.tick(now)
                self._context.store.grace.end_if_due(served, now)
                if self._expire(now):  # more may be due, but requests have their turn first
                    next_tick = now
                self._tick(now)
            self._loop.turn(until=next_tick)
        self._close()
        return self._status

    def _on_hang_up(self, peer: Peer) -> None:
        self._context.permits.disconnect(peer)
        self._loop.on_hang_up(peer)

    def _stop(self, status: int = 0) -> None:
        self._status = status

    def _restart(self) -> None:
        # If the configuration has been broken since our start, refuse now. The next serving
        # process would fail on it, and no one would be serving.
        load(sys.argv[1:])
        self._stop(EXIT_RESTART)

    def _expire(self, now: float) -> bool:
        """Delete some of the entries whose `idle_ttl` has run out. False if there were none."""
        expired = self._context.store.expire(now)
        for version in expired:
            log.info("%r was idle for its idle_ttl, and is deleted", version.record.terms.name)
        return bool(expired)

    def _tick(self, now: float) -> None:
        """One round of housekeeping."""
        context = self._context
        store = context.store
        peers = context.peers
        self._manager.ping()
        is_due = now >= self._next_full_collection
        if is_due:
            self._next_full_collection = now + _FULL_COLLECTION
        gc.collect(2 if is_due else 0)
        peers.tick(now)
        context.backends.gpus.keepers.tick()
        queues.sweep(context)
        context.check_files(_CHECKED_EACH_TICK)
        if not context.ready:
            self._check_preload()
        if self._metrics and now >= self._next_metrics:
            self._next_metrics = now + 1
            self._metrics.update(store, context.stats())
            self._metrics.update_followers(store, context.followers)
        if peers:
            return
        if not self._listeners.are_reachable():
            log.warning("the runtime folder was removed, so no client can reach this daemon")
            self._stop()
        elif len(store.versions) > store.accounts.total[DORMANT]:
            peers.last_seen = now
        elif now - peers.last_seen >= self._config.exit_when_idle:
            log.info("empty and idle")
            self._idled_out = True
            self._stop()

    def _check_preload(self) -> None:
        """Report that we are ready, once the process that preloads checkpoints has ended."""
        status = self._preload.poll() if self._preload else 0
        if status is None:
            return
        if status:
            log.error("preloading failed, with status %d", status)
        # A failure stops only a first start. After a crash, we serve on for the sake of the
        # entries that clients already hold.
        if status and self._context.journal.fd_store.is_new:
            self._stop(EXIT_CONFIGURATION)
        else:
            self._context.ready = True
            self._manager.tell("READY=1")

    def _close(self) -> None:
        """Committed versions stay as they are, for the next serving process."""
        context = self._context
        store = context.store
        if self._preload:
            self._preload.kill()
            self._preload.wait()
        context.permits.close()
        context.router.close()
        if self._metrics:
            self._metrics.close()
        full_stop = self._listeners.supervised and self._status != EXIT_RESTART
        if full_stop:
            # No holder will come back, so the files of retired and unnamed versions must go now.
            for peer in {lease.peer for lease in store.leases.values()}:
                store.disconnect(peer, time.monotonic())
            store.grace.end_if_due(math.inf, time.monotonic())
        context.apply_changes()
        context.journal.close(store_survives=not full_stop, forget_numbers=self._idled_out)
        context.backends.close()
        if full_stop:
            self._listeners.close()
        context.peers.close()  # last, so that a client who sees it knows the folder is free
