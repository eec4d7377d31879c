"""What the gateway knows of its workers: their state and health, which one gets a job, and the client to each."""
