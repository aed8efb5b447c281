"""Static key-value buffers, and what a block sees of a cache."""
