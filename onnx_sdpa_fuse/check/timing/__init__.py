"""How fast a result is, and on which kernels."""
