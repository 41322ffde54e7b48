"""How a process reaches a daemon: its folder, its sockets, and the leases held through them."""
