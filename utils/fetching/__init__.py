"""The parts of utils/tests_fetcher.py. They use the standard library alone."""
