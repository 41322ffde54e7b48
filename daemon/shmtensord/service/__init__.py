"""The daemon as a program: how it starts, stays up, and stops.

A memfd lasts only as long as some process has it open. If the daemon were one process, its crash
would lose every entry. So it is two:

    the manager           Holds the listening sockets, and an *fd store* with a copy of each
                          segment's fd. It reads nothing that a client sends. It is systemd, or
                          where there is none, our own `supervisor`.
    the serving process   Does all the work (`server`), and may die at any moment.

They speak systemd's protocol (`manager`), so the serving process is the same under both. It is
started with the sockets and the stored fds, and it sends each new segment's fd to the store before
it commits the version. While no one is serving, new clients wait in the sockets' backlog.

How a serving process ends decides what comes next:

    status 0              A full stop, after SIGTERM or a `shutdown` request. The store is emptied.
    status 75             A restart that an admin asked for. The next one starts at once.
    status 78             Preloading failed at a first start. It is not tried again.
    anything else         A crash. The next one starts with the same store. The supervisor gives up
                          only if the very first one fails with an error before it is ready.

Each new serving process runs the code that is installed by then, so a restart is also an upgrade.
The supervisor is never replaced. These must therefore stay as they are, in every release:

- The names under which a supervisor passes fds, and the flags with which it was started.
- SIGKILL to the serving process costs no entry in host memory, and SIGTERM is a full stop.
- The serving process and the supervisor both keep the runtime folder's `lock` file open.

With the last two, `shmtensor-ctl` restarts or stops a daemon whose protocol it does not speak.

`config` and `settings` read the flags and the file. `last_good` remembers the settings that last
worked, so that a mistake in the file cannot put entries out of reach. `credentials` checks that the
kernel tells users apart, `preload` loads entries at the start, and `metrics` serves Prometheus.
"""
