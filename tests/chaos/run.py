"""A whole run: one daemon, and rounds after each of which it must be as it was at the start."""

import asyncio
import functools
import gc
import itertools
import math
import os
import random
import socket
import tempfile
import time
from collections import Counter, defaultdict, deque

import torch

from shmtensor.data import SharedCache
from tests.chaos import builders, contents, features, leaks, processes, streams
from tests.chaos.crashes import Crashes
from tests.chaos.history import History
from tests.chaos.ledger import Ledger
from tests.chaos.operations import options_of
from tests.chaos.orders import GUEST, LASTING, NAMES, QUOTA, UPDATED_KEYS, Order, Outcome, Sighting
from tests.chaos.queue_ledger import QueueLedger
from tests.chaos.round import Round
from tests.chaos.runtime_folder import RuntimeFolder
from tests.harness import MIB, PATIENCE, Daemon, wait_until

_OPERATIONS_OF_A_ROUND = 1000


class Run:
    def __init__(self, folder, seed):
        self.folder, self.seed, self.random = folder, seed, random.Random(seed)
        titles = [
            "operations",
            "checks",
            "kills",
            "stops",
            "forks",
            "signals",
            "full runtime folders",
            "full stops",
            "items",
            "allowed errors",
        ]
        self.counts = {title: Counter() for title in titles}
        self.ledger, self.items = Ledger(), QueueLedger()
        self.stream = streams.StreamLedger()
        self.generation = 0  # of the names that are built and deployed to
        self.steps = defaultdict(lambda: deque([2000], 20))  # of each kind's latest trapped orders
        self.history = History()
        self._stamps = itertools.count(1)
        self._log_checked = 0  # bytes of the daemon's log

    def play(self, operations, kills):
        """Takes over this process: it adopts orphans, and ends all of its descendants."""
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        tempfile.tempdir = str(self.folder)  # for what multiprocessing leaves when it is killed
        processes.adopt_orphans()
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(self.folder / "run"))
        self.listener.listen()
        for path in (self.folder, self.folder / "run"):
            path.chmod(0o1777)  # for the guest
        flags = ["--max-bytes", str(QUOTA), *["--users", str(GUEST)] * (os.geteuid() == 0)]
        self.runtime = RuntimeFolder(self.folder)
        data_dir = self.folder / "data"
        self.daemon = Daemon(self.runtime.address, "--data-dir", str(data_dir), *flags)
        self.daemon.data_dir = data_dir
        self.crashes = Crashes(self.daemon, self.random)
        try:
            self._play_rounds(operations, kills)
        except BaseException:
            self.history.save(self.folder, self.daemon)
            raise
        finally:
            processes.end_descendants(spared=self.daemon.process.pid)
            self.daemon.close()
            self.runtime.close()

    def _play_rounds(self, operations, kills):
        began = time.monotonic()
        self._load_the_library()
        gc.freeze()  # or each collection walks all of torch
        with self.daemon.connect() as client:
            at_start = leaks.start_of_daemon(self.daemon, client)
        for left in range(max(operations // _OPERATIONS_OF_A_ROUND, 1), 0, -1):
            with self.daemon.connect() as client:
                self._publish_lasting_names(client)
            gc.collect()
            # A round goes on until all of its faults have struck, so later ones may be shorter.
            missing = operations - self.counts["operations"].total()
            Round(self, max(math.ceil(missing / left), 1), kills // left).play()
            kills -= kills // left
            with self.daemon.connect() as client:
                self._drain_the_queue(client)
                self._flood_the_stream(client)
                self._read_all(client, self._stop_fully(client) if left % 2 else ())
                if left % 4 == 1:
                    self._read_all(client, self._reboot(client))
                self._delete_all(client)
                leaks.check_orphans(self.daemon)
                leaks.check_daemon(self.daemon, client, at_start)
            self.check_logs()
            deaths = self.daemon.log().count("is restarted")
            assert deaths == len(self.crashes), f"{deaths} crashes, of {len(self.crashes)} caused"
            assert self.daemon.process.poll() is None, "the supervisor has ended"
            processes.reap()
            done = ", ".join(f"{self.counts[key].total()} {key}" for key in ("operations", "kills"))
            print(f"{done} after {time.monotonic() - began:.0f} s", flush=True)

    def _load_the_library(self):
        """It imports its parts on first use, and a fork in mid-import would find half a module."""
        with self.daemon.connect() as client:
            client.get_or_create("first use", lambda: {"a": torch.ones(1)})
            # The daemon makes its file of fingerprints for the first one, and then keeps it.
            client.get_or_create("first use", lambda: {"a": torch.ones(1)}, fingerprint="first")
            client.update("first use", {"a": torch.ones(1)})
            client.get("first use", framework="numpy")
            client.get_or_create("on disk", functools.partial(contents.model, 0), strategy="disk")
            client.intern(builders.model_to_intern(0))
            with streams.open_stream(client) as stream, stream.subscribe() as subscriber:
                stream.put(torch.ones(1))
                asyncio.run(subscriber.aget())
            del stream, subscriber
            client.share("first use", torch.ones(1))
            client.delete("first use")
            features.open_queue(client).put(torch.ones(1))
            asyncio.run(features.open_queue(client).aget())
            SharedCache("cache", max_bytes=MIB, client=client)[0] = torch.ones(1)
            client.put_many({"model": contents.model(0)})
            client.clone("model", "copy")
            client.put_module("model", torch.nn.Linear(1, 1))
            # Only a model that nothing else holds gets a twin.
            follower = client.follow_module("model", torch.nn.Linear(1, 1))
            with follower, follower.current():
                client.put_module("model", torch.nn.Linear(1, 1))
                wait_until(lambda: client.followers("model")[0].version == 3)
            del follower
            self._delete_all(client)
        gc.collect()
        self.daemon.wait_until_empty()

    def order(self, kind, name, seat=None):
        floor = self.ledger.floors[name]
        order = Order(next(self._stamps), kind, name, seat, floor, time.monotonic())
        for ledger in (self.ledger, self.items, self.stream):
            ledger.expect(order)
        return order

    def _publish_lasting_names(self, client):
        for name in NAMES:
            if name.partition("/")[0] in LASTING:
                self._publish(client, name)

    def _publish(self, client, name):
        order = self.order("put", name)
        keys = UPDATED_KEYS if order.family == "updated" else "abc"
        trees = {name: contents.tree(keys, order.stamp, self.random)}
        if order.family == "model":
            trees = {name: contents.model(order.stamp)}
        elif order.family == "batched":
            trees = contents.batch(name, order.stamp, self.random)
        entry = client.put_many(trees, **options_of(order))[0]
        self.ledger.note(order, Outcome([Sighting(entry.version, order.stamp)]))
        return entry.version

    def _drain_the_queue(self, client):
        queue, outcome = features.open_queue(client), Outcome()
        for stamp, number, tree in (queue.get_nowait() for _ in range(queue.qsize())):
            assert contents.verify(tree) == {str(number): stamp}
            outcome.received.append((stamp, number))
        self.items.note(self.order("dequeue", "queue"), outcome)
        arrived, lost = self.items.check()
        self.counts["items"].update({"arrived once": arrived, "died with their consumer": lost})
        self.items = QueueLedger()

    def _flood_the_stream(self, client):
        """Its subscribers have left or were killed, so none may hold up a producer."""
        with streams.open_stream(client) as stream:
            for number in range(2 * streams.MAXSIZE):
                stream.put(number, timeout=PATIENCE)
        self.counts["items"]["reached a subscriber"] += len(self.stream)
        self.stream = streams.StreamLedger()

    def _reboot(self, client):
        """Gives the lasting names that may be gone after that."""

        def on_disk():
            return {
                (entry.owner, entry.name, entry.version, entry.origin)
                for entry in client.list()
                if entry.strategy == "disk"
            }

        self._publish(client, "churned/disk")
        client.delete("churned/disk")
        before = on_disk()
        self.history.note("a reboot")
        self.daemon.reboot()
        self.counts["full stops"]["reboot"] += 1
        assert on_disk() == before, f"a reboot has lost or brought back {on_disk() ^ before}"
        assert len(client.list()) == len(before), "an entry in memory has outlived a reboot"
        self.ledger.forget_memory()
        floor = self.ledger.floors["churned/disk"]
        assert self._publish(client, "churned/disk") > floor, "a reboot has lowered a number"
        return [name for name in NAMES if not name.endswith("/disk")]

    def _stop_fully(self, client):
        """Gives the lasting names that may be gone after that."""
        held = [client.get(name) for name in NAMES if name.partition("/")[0] in LASTING]
        before = [*map(contents.verify, held)]
        end = self.random.choice([self.daemon.stop, self.daemon.kill])
        self.daemon.pid = client.stats().pid
        self.history.note(f"a full stop: {end.__name__}")
        end()
        self.daemon.start()
        self.counts["full stops"][end.__name__] += 1
        assert [*map(contents.verify, held)] == before, "a full stop changed held tensors"
        return [name for name in NAMES if "file_descriptor" in name or name.startswith("shared")]

    def _read_all(self, client, may_be_lost):
        there = {entry.name for entry in client.list() if entry.owner != str(GUEST)}
        for name in NAMES:
            order = self.order("lease", name)
            assert name in there or order.family not in LASTING or name in may_be_lost, (
                f"{name} is lost"
            )
            if name in there:
                with client.lease(name, framework="numpy") as lease:
                    entry, parts = lease.entry, contents.verify(lease.tensors)
                seen = Sighting(entry.version, entry.metadata["stamp"], parts)
                self.ledger.note(order, Outcome([seen]))
        self.ledger.check()

    def _delete_all(self, client):
        """But for interned entries, which must go by themselves."""
        for entry in client.list():
            if not entry.name.startswith("interned/"):
                client.delete(entry.name, owner=entry.owner)
            if entry.name in NAMES and entry.owner != str(GUEST):
                seen = Sighting(entry.version, entry.metadata["stamp"])
                self.ledger.note(self.order("delete", entry.name), Outcome([seen]))
        # A name that has lost its current version in memory still has those that it keeps on disk.
        kept = {(each.name, each.owner) for each in client.list(all=True) if each.state == "kept"}
        for name, owner in kept:
            client.delete(name, owner=owner)

    def check_logs(self):
        complaints = self.folder / "complaints"
        assert not (complaints.exists() and (text := complaints.read_text())), text
        size = (self.folder / "daemon.log").stat().st_size
        if size == self._log_checked:
            return
        self._log_checked = size
        log = self.daemon.log()
        for word in ["Traceback", " is lost"]:
            assert word not in log, f"the daemon logged:\n{log[max(log.index(word) - 200, 0) :]}"

    def summary(self):
        return "\n".join(
            f"{counts.total()} {title}"
            + "".join(f"\n{count:8} {kind}" for kind, count in sorted(counts.items()))
            for title, counts in self.counts.items()
        )
