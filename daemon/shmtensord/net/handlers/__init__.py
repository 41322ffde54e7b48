"""One handler for each command. A handler returns the reply, or raises."""

from collections.abc import Callable
from typing import Any

from shmtensor._wire import codec, commands
from shmtensor._wire.commands import Command
from shmtensor._wire.replies import Reply
from shmtensor.errors import InvalidRequestError
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers, follow, manage, many, publish, read
from shmtensord.net.request import Incoming

_HANDLERS: dict[type[Command[Any]], Callable[[Context, Incoming, Any], Reply]] = {
    commands.Get: read.get,
    commands.GetMany: many.get_many,
    commands.Open: many.open_many,
    commands.Export: read.export,
    commands.Transfer: read.transfer,
    commands.Claim: read.claim,
    commands.Resume: read.resume,
    commands.Follow: follow.follow,
    commands.ListFollowers: follow.list_followers,
    commands.Begin: publish.begin,
    commands.GetOrBegin: publish.get_or_begin,
    commands.Revise: publish.revise,
    commands.Allocate: publish.allocate,
    commands.MakeRoom: publish.make_room,
    commands.Resize: publish.resize,
    commands.Adopt: publish.adopt,
    commands.Commit: publish.commit_soon,
    commands.Put: publish.put,
    commands.CommitMany: many.commit_many,
    commands.Equip: containers.equip,
    commands.Grow: containers.grow,
    commands.Info: manage.info,
    commands.ListEntries: manage.list_entries,
    commands.GetStats: manage.stats,
    commands.Delete: manage.delete,
    commands.Shutdown: manage.shutdown,
}
BY_OP = {command.op: command for command in _HANDLERS}


def run(context: Context, request: Incoming, op: str, frame: bytes) -> Reply:
    if (command := BY_OP.get(op)) is None:
        raise InvalidRequestError(f"unknown operation {op!r:.80}")
    return _HANDLERS[command](context, request, codec.decode(frame, command))
