"""Activations of a whole dataset, written to shards and read back."""
