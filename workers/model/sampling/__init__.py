"""From a step's logits to its tokens: grammars, penalties, the draw and logprobs."""
