"""Direct start: a worker that wakes a waiter starts it itself, ahead of its backlog.

No broker holds such a message, but the store still does. If the worker dies, the call's turn ends
and any worker's sweep publishes it. A message that this worker can't start soon goes through the
broker.
"""
