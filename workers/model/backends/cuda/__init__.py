"""NVIDIA and AMD GPUs: Triton kernels and CUDA graphs."""
