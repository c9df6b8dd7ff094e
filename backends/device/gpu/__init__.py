"""Kernels for Metal and CUDA. Each is used only after it has proved itself on this machine."""
