"""Who may ask for what: API keys, rate limits and admission to a model."""
