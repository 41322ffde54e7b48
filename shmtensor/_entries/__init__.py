"""Reading, publishing and updating an entry: the steps behind the client's calls."""
