"""Checks for the authors of models. Each prints the compile report when it fails."""

from .assertions import assert_capture_matches, assert_compiles_at_most, assert_no_graph_breaks

__all__ = ["assert_capture_matches", "assert_compiles_at_most", "assert_no_graph_breaks"]
