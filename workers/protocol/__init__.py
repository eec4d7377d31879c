"""What the gateway and a worker agree on. It is the only part of `workers` that the gateway imports."""
