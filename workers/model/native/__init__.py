"""The CPU's fast path: small C kernels in `kernels/`, compiled on first use, and their checked Python wrappers.

`build` compiles and loads. `packing`, `linear` and `attention` speed up any architecture under transformers' own
forward. `decoder` runs a whole step of a Llama-like model in one call, on the same packed weights and cache.
"""
