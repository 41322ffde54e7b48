"""Every error that shmtensor raises. The daemon sends them by class name."""


class ShmTensorError(Exception):
    """The base of all shmtensor errors."""


class NotFoundError(ShmTensorError, KeyError):
    """No such name, version or key."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class DaemonUnavailableError(ShmTensorError, ConnectionError):
    """The daemon is not running, went away, or did not answer in time."""


class OutOfSpaceError(ShmTensorError):
    """The quota, the memory, a tmpfs or the file descriptors would run out."""


class VersionConflictError(ShmTensorError):
    """The name's current version is not the one that `if_version` asked for."""


class AccessDeniedError(ShmTensorError):
    """The caller may not do this, or a folder has an unsafe owner or mode."""


class InvalidRequestError(ShmTensorError, ValueError):
    """An argument, a tree or a message is malformed, or asks for what cannot be shared."""


class CheckpointError(ShmTensorError):
    """A checkpoint cannot be read or written."""


class DeviceError(ShmTensorError):
    """A device is missing or cannot be used."""


# For a client to raise what the daemon has sent. It has only the classes above.
BY_NAME: dict[str, type[ShmTensorError]] = {
    kind.__name__: kind for kind in ShmTensorError.__subclasses__()
}
