"""One call of `generate`: its passes, its steps and its result."""
