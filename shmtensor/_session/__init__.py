"""This process's link to a daemon: its sockets, its requests, and the leases that it holds.

From the bottom up: a `Channel` is the sockets to one daemon process. A `Ledger` lists the leases.
A `Dialer` replaces a channel that has closed, and takes the ledger's leases again. A `Connection`
sends commands through a dialer. A `Hold` is one lease.
"""
