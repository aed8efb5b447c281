"""Matrix kernels for a CPU, and the rewriting of a graph to use them."""
