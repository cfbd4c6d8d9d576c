"""Direct start: a worker that wakes a waiter starts it itself, ahead of its backlog.

No broker holds such a message, so the store keeps a copy until Celery acknowledges it. If the
worker dies, the copy falls due and any worker's sweep publishes it. A message that this worker
can't start soon goes through the broker.
"""
