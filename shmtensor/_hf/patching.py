"""Sharing the loads of a program that knows nothing of us, and that must not fail because of us."""

import contextlib
import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from shmtensor._hf import interception
from shmtensor._hf.interception import Load
from shmtensor._models import interning
from shmtensor._session.connection import Connection, connection_to
from shmtensor._session.dialer import Settings
from shmtensor._wire import address
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError, ShmTensorError

_PATIENCE = 1.0  # seconds to wait for a daemon that is not there, in case it is restarting
_TIMEOUT = 10.0


def patch(client: Client | None = None, *, gpu: bool = False) -> contextlib.ExitStack:
    """Handle every thread's loads, until the result is closed."""
    handler = partial(_load, client, gpu, set())
    undo = contextlib.ExitStack()
    interception.install()
    interception.everywhere.append(handler)
    undo.callback(interception.everywhere.remove, handler)
    return undo


def _load(client: Client | None, gpu: bool, reported: set[object], load: Load) -> Any:
    """Share the load, or else run it as usual. `reported` has the causes already warned of."""
    from shmtensor._hf.sharing import Destination, SharedLoad

    shared = None
    try:
        to = Destination(connected(client), may_be_on_gpu=gpu)
        shared = SharedLoad(load, to, as_if_private=True)
        model = shared.model()
        if to.is_gpu:  # the program may go on to train it
            interning.watch(model)
        return model
    except Exception as error:
        reason = str(error) if isinstance(error, ShmTensorError) else repr(error)
        # A pipeline loads several models, and a daemon that is down or full fails them all alike.
        kind = reason if isinstance(error, InvalidRequestError) else type(error)
    # If the fault is in the program's own arguments, this raises as it would without us.
    model = load.run() if shared is None or shared.loaded is None else shared.loaded
    if kind not in reported:
        reported.add(kind)
        warn(f"shmtensor: this process has its own copy of {load.source}: {reason}")
    return model


def connected(client: Client | None) -> Client:
    """A client whose daemon answers. Raises soon if it does not, so as not to stall a load."""
    if client is None:
        path = address.given(None)
        if path is None:
            return connect()
        client = Client(connection_at(path))
    client.connection.open(patience=_PATIENCE)
    return client


def connection_at(path: Path) -> Connection:
    """The one that `connect` gives by default, but not yet open."""
    return connection_to(Settings(path, _TIMEOUT, None))


def warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    except RuntimeWarning:  # the program turns warnings into errors
        logging.getLogger("shmtensor").warning(message)
