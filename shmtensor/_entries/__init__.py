"""Reading, publishing and updating an entry. Each can be read from top to bottom in one file."""
