"""Consul: `backend` and `waitlist` lay out the keys, and `client` sends the requests."""
