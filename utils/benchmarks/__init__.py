"""The benchmarks that docs/benchmarks.md reports."""
