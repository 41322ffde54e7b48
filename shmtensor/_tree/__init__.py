"""A tree of tensors as plain data: its manifest, and the plan for laying out its bytes."""
