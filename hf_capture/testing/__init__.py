"""Checks for the authors of models."""
