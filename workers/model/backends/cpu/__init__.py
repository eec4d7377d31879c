"""The CPU's back end: small C kernels in `kernels/`, compiled on first use, and their checked Python wrappers.

`build` compiles and loads them. `packing`, `linear` and `attention` speed up any architecture under transformers' own
forward pass. `decoder` runs a whole step in one call, on the same packed weights and cache.
"""
