"""ZooKeeper: `backend` and `waitlist` lay out the nodes, and `client` sends the requests."""
