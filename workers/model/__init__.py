"""Everything that touches a tensor.

At start-up, `startup` has `loading` place the weights and `runners` choose a way to run them. `backends` offer faster
kernels, each checked by the `probe`, and `capacity` sizes the KV cache. `cache` and `decoder` describe a model's
layers to all of these. In a step, a runner's logits go to `sampling`.
"""
