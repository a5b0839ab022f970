"""Triton kernels for CUDA devices. `checking` is the way in, and the only module that imports without triton."""
