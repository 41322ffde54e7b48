"""The check of `doctor` for the followers that do not serve their name's current version."""

from shmtensor import ShmTensorError
from shmtensor._wire.commands import ListStragglers
from shmtensor._wire.replies import Straggler
from shmtensor_ctl import reports
from shmtensor_ctl.arguments import Daemon
from shmtensor_ctl.doctor import Finding

_MOST_NAMED = 5


def check(daemon: Daemon, *, answers: bool) -> Finding:
    """`answers` is whether the daemon has passed the socket check."""
    if not answers:
        fix = "mend what the socket check found, and run doctor again"
        return Finding("skipped", "no daemon answers", fix)
    try:
        listing = daemon.client(patience=0).connection.call(ListStragglers()).reply
    except ShmTensorError as error:
        return Finding("skipped", str(error), "run 'shmtensor-ctl restart', and then doctor again")
    behind = sorted(listing.stragglers, key=lambda each: not each.status.error)
    if not behind:
        return Finding("ok", f"none of {listing.count} is behind")
    named = "; ".join(map(_describe, behind[:_MOST_NAMED]))
    fix = (
        "see 'shmtensor-ctl info NAME'; roll back a version that they cannot take, "
        "and resume or restart a process that stays behind"
    )
    return Finding("warning", f"{len(behind)} of {listing.count} are behind: {named}", fix)


def _describe(straggler: Straggler) -> str:
    status = straggler.status
    how = "is stuck" if status.error else "lags"
    why = status.error or f"for {straggler.seconds:.0f} s"
    return (
        f"{reports.who(status)} {how} on version {status.version} of {straggler.name!r}, "
        f"which is at {straggler.version} ({why})"
    )
