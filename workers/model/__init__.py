"""Everything that touches a tensor.

At start-up, `startup` has `loading` place the weights and `runners` choose `paged` or `per_sequence` for them, going
by the config's `traits`; `encoders` runs the models that write no text. `tuning` then swaps in faster parts from
`attention`, `native` and `onednn`, each checked by the `probe`, and `capacity` sizes the KV cache.

In a step, the runner's logits go to `results`, which applies each `grammar` through `masks` and then calls `sampling`.
"""
