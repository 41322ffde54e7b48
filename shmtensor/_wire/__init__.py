"""What the library and the daemon say to each other, defined once. See docs/protocol.md."""
