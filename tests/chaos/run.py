"""A whole run: one daemon, and rounds after each of which it must be as it was at the start."""

import gc
import itertools
import random
import socket
import tempfile
import time
from collections import Counter, defaultdict

import torch

from tests.chaos import contents, leaks, processes
from tests.chaos.crashes import Crashes
from tests.chaos.ledger import Ledger
from tests.chaos.orders import LASTING, NAMES, UPDATED_KEYS, Order, Outcome, Sighting
from tests.chaos.round import Round
from tests.harness import Daemon

_OPERATIONS_OF_A_ROUND = 1000


class Run:
    def __init__(self, folder, seed):
        self.folder, self.seed, self.random = folder, seed, random.Random(seed)
        titles = ["operations", "checks", "kills", "stops", "forks", "allowed errors"]
        self.counts = {title: Counter() for title in titles}
        self.ledger = Ledger()
        self.steps = defaultdict(list)  # that orders of each kind have taken
        self._stamps = itertools.count(1)

    def play(self, operations, kills):
        """Takes over this process: it adopts orphans, and ends all of its descendants."""
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        tempfile.tempdir = str(self.folder)  # for what multiprocessing leaves when it is killed
        processes.adopt_orphans()
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(self.folder / "run"))
        self.listener.listen()
        self.daemon = Daemon(self.folder / "daemon")
        self.crashes = Crashes(self.daemon, self.random)
        try:
            self._play_rounds(operations, kills)
        finally:
            processes.end_descendants(spared=self.daemon.process.pid)
            self.daemon.close()

    def _play_rounds(self, operations, kills):
        self._load_the_library()
        with self.daemon.connect() as client:
            at_start = leaks.start_of_daemon(self.daemon, client)
        for left in range(max(operations // _OPERATIONS_OF_A_ROUND, 1), 0, -1):
            with self.daemon.connect() as client:
                self._publish_lasting_names(client)
            gc.collect()
            Round(self, operations // left, kills // left).play()
            operations, kills = operations - operations // left, kills - kills // left
            with self.daemon.connect() as client:
                self._read_and_delete_all(client)
                self.ledger.check()
                leaks.check_daemon(self.daemon, client, at_start)
            self.check_logs()
            deaths = self.daemon.log().count("is restarted")
            assert deaths == len(self.crashes), f"{deaths} crashes, of {len(self.crashes)} caused"
            assert self.daemon.process.poll() is None, "the supervisor has ended"
            processes.reap()

    def _load_the_library(self):
        """It imports its parts on first use, and a fork in mid-import would find half a module."""
        with self.daemon.connect() as client:
            client.get_or_create("first use", lambda: {"a": torch.ones(1)})
            client.update("first use", {"a": torch.ones(1)})
            client.get("first use", framework="numpy")
            client.share("first use", torch.ones(1))
            client.delete("first use")
        self.daemon.wait_until_empty()

    def order(self, kind, name, seat=None):
        floor = self.ledger.floors[name]
        order = Order(next(self._stamps), kind, name, seat, floor, time.monotonic())
        self.ledger.expect(order)
        return order

    def _publish_lasting_names(self, client):
        for name in NAMES:
            if (order := self.order("put", name)).family in LASTING:
                keys = UPDATED_KEYS if order.family == "updated" else "abc"
                tree = contents.tree(keys, order.stamp, self.random)
                metadata = {"stamp": order.stamp}
                entry = client.put(name, tree, strategy=order.strategy, metadata=metadata)
                self.ledger.note(order, Outcome([Sighting(entry.version, order.stamp)]))

    def _read_and_delete_all(self, client):
        there = {entry.name for entry in client.list()}
        for name in NAMES:
            order = self.order("delete", name)
            assert name in there or order.family not in LASTING, f"{name} is lost"
            if name in there:
                with client.lease(name, framework="numpy") as lease:
                    entry, parts = lease.entry, contents.verify(lease.tensors)
                seen = Sighting(entry.version, entry.metadata["stamp"], parts)
                self.ledger.note(order, Outcome([seen]))
                client.delete(name)

    def check_logs(self):
        complaints = self.folder / "complaints"
        assert not (complaints.exists() and (text := complaints.read_text())), text
        log = self.daemon.log()
        for word in ["Traceback", " is lost"]:
            assert word not in log, f"the daemon logged:\n{log[max(log.index(word) - 200, 0) :]}"

    def summary(self):
        return "\n".join(
            f"{counts.total()} {title}"
            + "".join(f"\n{count:8} {kind}" for kind, count in sorted(counts.items()))
            for title, counts in self.counts.items()
        )
