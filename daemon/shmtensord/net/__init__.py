"""The sockets, the loop that serves them, and one handler for each command."""
