"""`baton bench`: puts a workload on any OpenAI-compatible server, and measures it from outside."""
