"""The compiled decode step and the caches that it runs over."""
