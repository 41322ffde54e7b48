"""The insides of a queue."""
