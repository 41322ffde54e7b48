"""`broadcast`: an entry for every node's daemon, over a torch.distributed process group.

All ranks go through four steps together. After each they compare results (`_ranks`), so that if one
has failed, all raise.

    join       each connects to its daemon, and the source describes the entry
    prepare    ranks that share a daemon pick a leader, which allocates a segment there
    transfer   the bytes pass from the source down a chain of the leaders (`_chunks`, `_links`)
    commit     each leader publishes its copy
"""

import contextlib
import dataclasses
import itertools

import torch.distributed as dist
from torch import Tensor

from shmtensor._entries import read
from shmtensor._entries.draft import Draft
from shmtensor._segments.attachment import Attachment
from shmtensor._tree.devices import is_gpu
from shmtensor._tree.manifest import Manifest
from shmtensor._wire import codec
from shmtensor._wire.commands import Begin, Get
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import check_name, new_id
from shmtensor._wire.replies import PackedEntry
from shmtensor.client import Client, connect
from shmtensor.distributed import _chunks
from shmtensor.distributed._links import Inbound, Outbound
from shmtensor.distributed._ranks import Message, Ranks
from shmtensor.errors import (
    DaemonUnavailableError,
    DeviceError,
    InvalidRequestError,
    ShmTensorError,
)

__all__ = ["broadcast"]

_MARKER = ".broadcast/"
_CARRIED = ("metadata", "fingerprint", "idle_ttl", "evictable")  # the terms that the copies get


def broadcast(
    name: str,
    src: int = 0,
    *,
    group: dist.ProcessGroup | None = None,
    client: Client | None = None,
) -> Entry:
    """Copy the current version of `name` from the daemon of global rank `src` to every other.

    Every rank of the group calls this, and gets the entry in its own daemon. If one fails, all
    raise. No node commits until all have every byte.
    """
    try:
        with contextlib.ExitStack() as stack:
            return _Broadcast(name, src, Ranks(group), client, stack).run()
    except ShmTensorError as error:
        error.args = (f"cannot broadcast {name!r:.260}: {error}",)
        raise


class _Broadcast:
    """One rank's part. All that can fail is in a step of `agree`, so no rank leaves alone."""

    def __init__(
        self, name: str, src: int, ranks: Ranks, client: Client | None, stack: contextlib.ExitStack
    ) -> None:
        self._name = name
        self._src = src
        self._ranks = ranks
        self._given = client
        self._stack = stack
        self._marker = _MARKER + new_id()
        self._chunks: dict[int, Tensor] = {}
        stack.callback(self._chunks.clear)  # or a traceback would keep the source mapped

    def run(self) -> Entry:
        ranks = self._ranks
        src = self._src
        calls = ranks.agree(self._join)
        _check_same_arguments(calls)
        offer = calls[src]["offer"]
        leaders = ranks.agree(lambda: self._prepare(calls))
        chain = [src, *sorted(set(leaders.values()) - {src})]
        ranks.agree(lambda: self._transfer(chain, offer))
        try:
            entries = ranks.agree(lambda: self._commit() if ranks.own in chain[1:] else None)
        except ShmTensorError as error:
            error.args = (f"{error}; other nodes may have committed, so broadcast it again",)
            raise
        entries[src] = offer["entry"]
        entry = entries[leaders[ranks.own]]
        entry |= {"metadata": offer["entry"]["metadata"]}
        return codec.decode(codec.encode(entry), PackedEntry).unpacked()

    def _join(self) -> Message:
        """Connect, and return this rank's arguments. The source adds its offer."""
        check_name(self._name)
        if type(self._src) is not int or self._src not in self._ranks.all:
            raise InvalidRequestError(
                f"src is the global rank of one of the group, {self._ranks.all}, not {self._src!r}"
            )
        self._client = self._given or self._stack.enter_context(connect())
        # To learn which ranks share a daemon, each begins a version with a unique name, its
        # marker, and later looks for the others' markers. Comparing hostnames, paths, pids or uids
        # would not work, since containers change them all.
        self._begin(Begin(self._marker))
        offer = self._offer() if self._ranks.own == self._src else None
        return {"name": self._name, "src": self._src, "marker": self._marker, "offer": offer}

    def _begin(self, terms: Begin) -> Draft:
        draft = Draft(self._client.connection, terms)
        # The draft is not shown the error that ends the broadcast. It would add "cannot publish
        # <its name>" to an error that may have come from another rank.
        self._stack.callback(draft.__exit__, None, None, None)
        return draft.begin()

    def _offer(self) -> Message:
        """Lease the source's version, and describe what the other nodes will receive."""
        grant = read.acquire(self._client.connection, Get(self._name, describe=True))
        self._stack.callback(grant.hold.end)
        self._stack.callback(grant.handles.clear)
        reply = grant.reply
        if any(map(is_gpu, reply.devices)):
            raise DeviceError(
                "the entry is on a GPU; publish it with device='cpu', broadcast that, "
                "and publish it to a GPU on each node"
            )
        if reply.writable:
            raise InvalidRequestError(
                "the entry was made by share(), and other nodes could not see writes to it; "
                "broadcast a snapshot made by put()"
            )
        manifest = Manifest.decode(reply.manifest)
        segments = Attachment.of(grant, "read_only").buffers
        self._chunks |= _chunks.compact(manifest, segments)
        assert reply.entry
        return {
            "entry": dataclasses.asdict(reply.entry),
            "manifest": manifest.encode(),
            "chunks": [(offset, len(chunk)) for offset, chunk in self._chunks.items()],
        }

    def _markers_here(self) -> set[str | None]:
        """The markers of the ranks that have the same daemon and the same user as this one."""
        owners = {each.name: each.owner for each in self._client.list(f"{_MARKER}*", all=True)}
        if self._marker not in owners:
            raise DaemonUnavailableError(f"the daemon at {self._client.address} restarted")
        return {marker for marker, owner in owners.items() if owner == owners[self._marker]}

    def _prepare(self, calls: dict[int, Message]) -> int:
        """Returns the rank that acts for this node. That one reserves the quota."""
        markers = self._markers_here()
        node = [rank for rank, call in calls.items() if call["marker"] in markers]
        leader = self._src if self._src in node else node[0]
        if self._ranks.own == leader != self._src:
            offer = calls[self._src]["offer"]
            self._manifest = Manifest.decode(offer["manifest"])
            terms = Begin(self._name, **{key: offer["entry"][key] for key in _CARRIED})
            self._draft = self._begin(terms)
            # One segment, which ends with the last chunk. An entry with no bytes needs none.
            sizes = [offset + size for offset, size in offer["chunks"][-1:]]
            self._segments = self._draft.allocate(sizes)
        return leader

    def _transfer(self, chain: list[int], offer: Message) -> None:
        """Receive from the rank before this one in the chain, and send to the one after it."""
        own = self._ranks.own
        group = self._ranks.group
        after = dict(itertools.pairwise(chain)).get(own)
        sender = None if after is None else Outbound(group, after)
        if self._chunks and sender:
            _chunks.send(self._chunks.values(), sender)
        elif own in chain[1:]:
            receiver = Inbound(group, chain[chain.index(own) - 1])
            for segment in self._segments:
                _chunks.receive(segment, offer["chunks"], receiver, sender)
            self._markers_here()  # a daemon that lost the draft must be found before any commit

    def _commit(self) -> Message:
        # The metadata is left out, since all ranks have it already and it may be large.
        return dataclasses.asdict(self._draft.commit(self._manifest)) | {"metadata": None}


def _check_same_arguments(calls: dict[int, Message]) -> None:
    (first, expected), *others = calls.items()
    for rank, call in others:
        for key in ("name", "src"):
            if call[key] != expected[key]:
                raise InvalidRequestError(
                    f"rank {rank} gave {key}={call[key]!r} and rank {first} gave "
                    f"{key}={expected[key]!r}; every rank must give the same"
                )
