"""What the daemon knows, and the rules for changing it. No I/O, and the clock is passed in."""
