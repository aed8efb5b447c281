"""Compiling, static inputs and CUDA graphs. Nothing here knows of capture."""
