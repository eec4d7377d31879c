"""Plain torch, which runs on every device."""
