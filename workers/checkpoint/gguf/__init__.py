"""GGUF files. Each is described once, in a folder of the files that transformers expects, which stands in for it.

`sources` finds the files, `header` reads them, and `folder` writes that description, from `architectures` and
`vocabulary`. `tensors` gives the weights.
"""
