"""ZooKeeper: `backend` lays out the nodes, and `client` sends the requests."""
