"""The errors that the docs allow, and when. Any other fails the run."""

from shmtensor._wire.limits import DEFAULT_GRACE
from shmtensord.state.grace import LONGEST_IF_CURRENT
from tests.chaos.orders import DELETED

_PEER_GONE = {"ConnectionRefusedError", "ConnectionResetError", "BrokenPipeError", "EOFError"}

LEFT_NOTHING = {"a crash before the commit", "if_version did not match", "a full runtime folder"}


def excuse(order, outcome, since_crash, dead, was_full):
    """Why the order may have failed as it did, or None.

    `since_crash(time)` is the age of the first crash after that time, or 0. `was_full` is whether
    the runtime folder had no room at some moment of the order.
    """
    kind, error, message = order.kind, outcome.error, outcome.message
    if error == "OutOfSpaceError" and was_full and "runtime folder" in message:
        return "a full runtime folder"
    if kind == "load":
        if order.worker_killed and error == "RuntimeError" and "DataLoader worker" in message:
            return "its worker was killed"
        if "daemon was restarted" in message and since_crash(order.began) > DEFAULT_GRACE:
            return "a holder came back too late"
    elif kind == "receive":
        gone = error == "NotFoundError" or (order.parcel.copied and error in _PEER_GONE)
        if gone and order.parcel.sender in dead:
            return "the sender has exited"
        if error == "NotFoundError" and since_crash(order.parcel.sent) > LONGEST_IF_CURRENT:
            return "a holder came back too late"
    elif error == "VersionConflictError" and outcome.if_version is not None:
        return "if_version did not match"
    elif error == "NotFoundError" and (outcome.sightings or outcome.built):  # asked for again
        if outcome.crashed and since_crash(order.began) > LONGEST_IF_CURRENT:
            return "a holder came back too late"
    elif error == "NotFoundError" and order.family in DELETED and kind != "get_or_create":
        return "no such name" if "no entry named" in message else None
    elif error == "DaemonUnavailableError" and outcome.crashed:
        if kind in ("delete", "watch"):  # a step of `watch` raises once its `wait` is over
            return "a crash"
        if outcome.built or (
            kind in ("put", "put_many", "create", "share", "update", "deploy")
            and not outcome.sightings
        ):
            in_doubt = "during the commit" in message
            return "a crash in the commit" if in_doubt else "a crash before the commit"
    return None
