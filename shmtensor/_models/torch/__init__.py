"""Surgery on torch's modules."""
