"""The `triton` backend: workers stage compressed tiles, and Triton kernels decode them."""
