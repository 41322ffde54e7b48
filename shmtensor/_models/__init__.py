"""Whole models: publishing their weights, and binding a model to an entry's weights."""
