"""What the operating system provides: libc, fds, threads, accounts and memory limits.

Nothing here knows of entries or tensors. The library and the daemon both build on it. Most of these
modules do something that the standard library seems to do already, and exist because the library
runs inside other people's programs, where four things can happen at any moment:

Ctrl-C. Python may raise KeyboardInterrupt between any two bytecodes, so a `try` or a `__del__` that
is written in Python can be cut short. `finalizer` cleans up with C calls alone, `handles` uses that
to own each fd, and `threads` starts and awaits threads in ways that an interrupt cannot break.
Those threads take no signals, which are the program's.

A kill or a fork. `locks` are the kernel's, so one that a dead process held is free again.
`weak_registry` lets a fork hook find the objects that a child must reset, and `witness` tells
whether a child still has our mappings.

A patched interpreter. gevent and eventlet replace threads, locks and sockets with their own.
`unpatched` has the real ones.

A lack of memory. Linux does not refuse a page of shared memory; it kills the process that touches
it. `headroom` reads the limits of the machine and of each cgroup, so that we can raise instead.
`limits` turns a lack of fds, threads or addresses into the same error.

The rest are small. `libc` and `linux` have the C calls and numbers that Python may lack, `memory`
reads this process's memory by address, `late_imports` keeps NumPy and asyncio out of start-up,
`accounts` names users and groups, `variables` sees those of running functions, `uwsgi` turns
that server's fork hooks on, `edges` waits for a write to an fd, `holes` frees a part of a file,
`openings` gives each reader its own opening of one, and `terminal` makes users' text safe to print.
"""
