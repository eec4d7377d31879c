"""OpenAI's chat completions, text completions and list of models."""
