"""What the operating system provides: libc, fds, threads, accounts and memory limits."""
