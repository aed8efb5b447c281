"""Checks for the authors of models. Each prints the compile report when it fails."""

from ..compat.startup import prepare

prepare()

from .assertions import assert_capture_matches, assert_compiles_at_most, assert_no_graph_breaks  # noqa: E402

__all__ = ["assert_capture_matches", "assert_compiles_at_most", "assert_no_graph_breaks"]
