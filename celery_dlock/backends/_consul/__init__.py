"""Consul: `backend` and `old` deal with keys, and `client` sends the requests."""
