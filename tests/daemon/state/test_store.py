"""Random walks through the store, beside a model that is too simple to be wrong."""

import copy
import itertools
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shmtensor import ShmTensorError
from shmtensor._tree.manifest import Summary
from shmtensord.state import reports
from shmtensord.state.limits import Limits
from shmtensord.state.model import Key, Peer, Segment, Terms
from shmtensord.state.store import Store

QUOTA = 10
PEERS = [Peer(f"peer{n}", n // 2, n, "", None, "") for n in range(3)]
peers, names, picks = st.sampled_from(PEERS), st.sampled_from("ab"), st.integers(0, 99)


def commit(store, draft, now=0, reused=()):
    store.finish(draft, b"", Summary(0, 0), now, reused)
    store.commit(draft)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store, self.now = Store(Limits(QUOTA)), 0
        self.ids = map(str, itertools.count())
        self.current, self.numbers, self.leases, self.files = {}, {}, {}, {}

    def snapshot(self):
        return copy.deepcopy([reports.entry(self.store, v) for v in self.store.versions.values()])

    def attempt(self, verb, *arguments):
        before = self.snapshot()
        try:
            verb(*arguments)
        except ShmTensorError:
            assert self.snapshot() == before
            return False
        return True

    def pick(self, number, *states):
        found = [v for v in self.store.versions.values() if v.state in states]
        return found[number % len(found)] if found else None

    def forget_idle(self, allowed):
        """The store may have dropped entries of its own accord, but only those allowed."""
        for key in set(self.current) - set(self.store.current):
            record = self.current.pop(key)
            assert allowed(record.terms)
            assert record.id not in [version_id for _, version_id in self.leases.values()]

    @rule(
        peer=peers,
        name=st.none() | names,
        if_version=st.none() | st.integers(0, 2),
        evictable=st.booleans(),
        idle_ttl=st.sampled_from([None, 2]),
    )
    def begin(self, peer, **terms):
        new = next(self.ids)
        if self.attempt(self.store.begin, peer, new, Terms(**terms), self.now):
            self.leases[new] = (peer, new)

    @rule(number=picks, size=st.integers(1, 6), reuse=st.booleans())
    def add_segment(self, number, size, reuse):
        if draft := self.pick(number, "pending"):
            segment = Segment(next(self.ids), size, "file_descriptor")
            if reuse and self.files:
                segment = list(self.files.values())[number % len(self.files)]
            if self.attempt(self.store.add_segments, draft, [segment]):
                self.files[segment.id] = segment
                self.forget_idle(lambda terms: terms.evictable)

    @rule(number=picks, size=st.integers(1, 6))
    def resize(self, number, size):
        draft = self.pick(number, "pending")
        if draft and self.attempt(self.store.resize_segment, draft, -1, size):
            self.files[draft.record.segments[-1].id] = draft.record.segments[-1]
            self.forget_idle(lambda terms: terms.evictable)

    @rule(number=picks, reuse=st.lists(picks, max_size=3))
    def commit(self, number, reuse):
        if draft := self.pick(number, "pending"):
            key, wanted = draft.record.key, draft.record.terms.if_version
            found = self.current[key].number if key in self.current else 0
            base = self.store.current.get(key)
            count = len(base.record.segments) if base else 0
            reused = self.store.reusable(draft, base, [n % count for n in reuse]) if count else []
            done = self.attempt(commit, self.store, draft, self.now, reused)
            assert done == (wanted in (None, found))
            if done and key:
                self.numbers[key] = self.numbers.get(key, 0) + 1
                assert draft.record.number == self.numbers[key]
                self.current[key] = draft.record

    @rule(peer=peers, number=picks)
    def acquire(self, peer, number):
        if version := self.pick(number, "current", "retired", "unnamed"):
            new = next(self.ids)
            self.store.acquire(peer, new, version, self.now)
            self.leases[new] = (peer, version.record.id)

    @precondition(lambda self: self.leases)
    @rule(peer=peers, number=picks)
    def release(self, peer, number):
        lease_id = list(self.leases)[number % len(self.leases)]
        self.store.release(peer, lease_id, self.now)
        if self.leases[lease_id][0] is peer:
            del self.leases[lease_id]

    @rule(peer=peers)
    def disconnect(self, peer):
        self.store.disconnect(peer, self.now)
        self.leases = {key: lease for key, lease in self.leases.items() if lease[0] is not peer}

    @rule(peer=peers, name=names)
    def delete(self, peer, name):
        key = Key(peer.uid, name)
        assert self.attempt(self.store.delete, key) == bool(self.current.pop(key, None))

    @rule(returning=st.sets(peers))
    def crash(self, returning):
        """Drafts are lost, and only some holders come back within the grace."""
        old, self.store = self.store, Store(Limits(QUOTA))
        self.store.numbers = old.numbers
        for version in sorted(old.versions.values(), key=lambda v: v.record.number):
            if version.state != "pending":
                self.store.grace.restore(
                    version.record, self.now, current=version.state == "current"
                )
        self.files = {s.id: s for v in self.store.versions.values() for s in v.record.segments}
        self.leases = {
            lease_id: (peer, version_id)
            for lease_id, (peer, version_id) in self.leases.items()
            if peer in returning and version_id in self.store.versions
        }
        for lease_id, (peer, version_id) in self.leases.items():
            self.store.acquire(peer, lease_id, self.store.versions[version_id], self.now)
        self.store.grace.end_if_due(math.inf, self.now)

    @rule()
    def tick(self):
        self.now += 1
        while self.store.expire(self.now):
            pass
        self.forget_idle(lambda terms: terms.idle_ttl)
        for version in self.store.current.values():
            ttl = version.record.terms.idle_ttl
            assert not ttl or version.leases or version.last_used + ttl > self.now

    @invariant()
    def exactly_what_is_named_or_held_exists(self):
        assert {key: v.record for key, v in self.store.current.items()} == self.current
        assert set(self.store.leases) == set(self.leases)
        held = {version_id for _, version_id in self.leases.values()}
        assert set(self.store.versions) == held | {record.id for record in self.current.values()}

    @invariant()
    def every_byte_is_counted_once_and_freed_once(self):
        while self.store.changes.freed:
            del self.files[self.store.changes.freed.pop().id]
        used = {segment for v in self.store.versions.values() for segment in v.record.segments}
        assert used == set(self.files.values())
        assert self.store.accounts.total["cpu"] == sum(segment.size for segment in used) <= QUOTA

    @invariant()
    def the_records_rebuild_the_entries(self):
        rebuilt = Store(Limits(QUOTA))
        for record in self.current.values():
            rebuilt.grace.restore(record, self.now)
        assert {key: v.record for key, v in rebuilt.current.items()} == self.current
        segments = {segment for record in self.current.values() for segment in record.segments}
        assert rebuilt.accounts.total["cpu"] == sum(segment.size for segment in segments)


TestStore = StoreMachine.TestCase
TestStore.settings = settings(max_examples=150, stateful_step_count=60)


def test_users_have_names_and_versions_of_their_own():
    store = Store(Limits(QUOTA))
    commit(store, store.begin(PEERS[0], "id", Terms("a"), 0))
    with pytest.raises(KeyError):
        store.find(Key(PEERS[2].uid, "a"))
    with pytest.raises(KeyError):
        store.find_by_id(PEERS[2], "id")
