"""The Triton kernels. The modules of the same names beside this folder choose their tiles and launch them.

Triton compiles a kernel again when an integer argument becomes 1, a multiple of 16 or too big for 32 bits, and when
a pointer's alignment changes. So whatever can vary between steps is typed, and listed in `do_not_specialize`.
"""
