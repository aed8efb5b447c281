"""Collecting tensors from one forward pass."""
