"""What the gateway and the workers both use: settings, logs, units, HTTP plumbing, tokenising and device groups."""
