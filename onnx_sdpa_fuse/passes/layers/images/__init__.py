"""Convolutions and group norms with their channels last, as CUDA's fastest kernels want them."""
