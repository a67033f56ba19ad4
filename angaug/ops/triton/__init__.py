"""The kernels of csrc/cuda in Triton, under the same names."""
