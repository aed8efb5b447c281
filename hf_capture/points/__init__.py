"""The places in a model that can be read or changed, and their names."""
