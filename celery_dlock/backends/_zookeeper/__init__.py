"""ZooKeeper: `backend` and `old` deal with nodes, and `client` sends the requests."""
