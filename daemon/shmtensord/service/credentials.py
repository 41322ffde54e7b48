"""Checks that the kernel tells the truth about who is at the other end of a socket.

Some sandboxes, such as older gVisor, answer `SO_PEERCRED` with the credentials of whoever asks.
Every client would then pass for the daemon's own user, who is an admin.
"""

import contextlib
import os
import socket
import struct

from shmtensor.errors import ShmTensorError

_NOBODY = 65534
_PATIENCE = 30


def require_true_credentials() -> None:
    """Have a child process connect, and compare what the kernel reports with who the child is."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0shmtensord-{os.urandom(16).hex()}")
        listener.listen()
        listener.settimeout(_PATIENCE)
        child = os.fork()
        if child == 0:
            try:
                _connect(listener)
            finally:
                os._exit(0)
        with listener.accept()[0] as peer:
            peer.settimeout(_PATIENCE)
            real_uid = int.from_bytes(peer.recv(4))
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    with contextlib.suppress(ChildProcessError):  # whoever started us may have ignored SIGCHLD
        os.waitpid(child, 0)
    pid, uid, _ = struct.unpack("iII", credentials)
    if (pid, uid) != (child, real_uid):
        raise ShmTensorError(
            "this kernel or sandbox cannot tell users apart, so every client would be an admin: "
            f"SO_PEERCRED reported pid {child} of uid {real_uid} as pid {pid} of uid {uid}; "
            "upgrade or leave the sandbox, or serve one user, with no --users and with "
            "SocketMode=0600 in any socket unit"
        )


def _connect(listener: socket.socket) -> None:
    """In the child: become another user if we can, connect, and say who we really are."""
    with contextlib.suppress(OSError):  # only root can, and for others the pid must do
        os.seteuid(_NOBODY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(listener.getsockname())
        listener.close()
        sock.send(os.geteuid().to_bytes(4))
        sock.recv(1)  # stays alive until the parent hangs up, as some sandboxes forget a dead peer
