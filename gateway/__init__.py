"""The gateway: speaks to clients in text, and to workers in token ids. It never imports torch."""
