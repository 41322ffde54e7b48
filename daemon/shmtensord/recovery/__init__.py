"""What a new serving process needs after a crash, and how it is stored."""
