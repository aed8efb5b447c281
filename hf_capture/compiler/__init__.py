"""Compiling a block, and reporting what the compiler did. It knows nothing of capture."""
