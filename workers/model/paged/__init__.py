"""The runner for plain causal attention: one flat batch a step, over one pool of KV pages."""
