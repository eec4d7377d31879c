"""The workers as the gateway sees them: clients, health, routing and the supervisor of local ones."""
