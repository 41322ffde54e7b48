"""The insides of a cache."""
