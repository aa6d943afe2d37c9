"""C kernels for a CPU, with the code that calls them."""
