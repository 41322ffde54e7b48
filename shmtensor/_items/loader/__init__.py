"""The insides of the DataLoader."""
