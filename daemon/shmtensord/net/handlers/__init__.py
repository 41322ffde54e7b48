"""One handler for each command. A handler returns the reply, or raises.

One that may have to wait is a generator. The docstring of `shmtensord.net` has the rules for that,
and `shmtensor._wire.commands` says what each command means.
"""

from collections.abc import Callable
from typing import Any

from shmtensor._wire import cache_commands, codec, commands, weight_reports
from shmtensor._wire.commands import Command
from shmtensor._wire.replies import Reply
from shmtensor.errors import InvalidRequestError
from shmtensord.net.context import Context
from shmtensord.net.handlers import (
    build,
    caches,
    follow,
    locking,
    manage,
    many,
    publish,
    queues,
    read,
    republish,
    streams,
    weights,
)
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps

Handler = Callable[[Context, Incoming, Any], Reply | Steps[Reply]]


def _equip(context: Context, request: Incoming, command: commands.Equip) -> Steps[Reply]:
    kind = context.store.draft(request.peer, command.version_id).record.terms.kind
    equip = {"cache": caches.equip, "stream": streams.equip}.get(kind, queues.equip)
    return equip(context, request, command)


_HANDLERS: dict[type[Command[Any]], Handler] = {
    commands.Get: republish.get,
    commands.GetMany: many.get_many,
    commands.Open: many.open_many,
    commands.Export: read.export,
    commands.Transfer: read.transfer,
    commands.Claim: read.claim,
    commands.Resume: read.resume,
    commands.Lock: locking.lock,
    commands.Follow: follow.follow,
    commands.ListFollowers: follow.list_followers,
    commands.ListStragglers: follow.list_stragglers,
    commands.Republish: republish.republish,
    commands.Begin: build.begin,
    commands.GetOrBegin: build.get_or_begin,
    commands.Revise: build.revise,
    commands.Allocate: publish.allocate,
    commands.Provide: publish.provide,
    commands.MakeRoom: publish.make_room,
    commands.Resize: publish.resize,
    commands.Adopt: publish.adopt,
    commands.Commit: publish.commit,
    commands.Put: publish.put,
    commands.CommitMany: many.commit_many,
    commands.Equip: _equip,
    commands.Grow: caches.grow,
    cache_commands.FitCache: caches.fit,
    cache_commands.ClearCache: caches.clear,
    weight_reports.ReportWeights: weights.report,
    weight_reports.ListWeights: weights.list_reports,
    commands.Info: manage.info,
    commands.ListEntries: manage.list_entries,
    commands.GetStats: manage.stats,
    commands.Delete: manage.delete,
    commands.CountEntries: manage.count_entries,
    commands.Shutdown: manage.shutdown,
}
BY_OP = {command.op: command for command in _HANDLERS}


def run(context: Context, request: Incoming, op: str, frame: bytes) -> Reply | Steps[Reply]:
    """Decode a request's command, and call its handler."""
    command = BY_OP.get(op)
    if command is None:
        raise InvalidRequestError(f"unknown operation {op!r:.80}")
    return _HANDLERS[command](context, request, codec.decode(frame, command))
