"""Steps in between the requests of a step on ZooKeeper or Consul."""

from unittest.mock import Mock


def before_the_commit(backend, monkeypatch, action):
    """Let something happen between the reads of the next step and its commit."""
    commit, actions = backend._nodes.commit, [action]

    def late_commit(writes):
        while actions:
            actions.pop()()
        return commit(writes)

    monkeypatch.setattr(backend._nodes, "commit", counted := Mock(wraps=late_commit))
    return counted
