"""The wire types: what the gateway and a worker send each other. A released peer must be able to read them."""
