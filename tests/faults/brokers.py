"""The brokers that a run can use: their settings, and what is left in them."""

import os
import subprocess

from tests.faults.terms import VISIBILITY_TIMEOUT
from tests.support import servers


class Redis(servers.Redis):
    def __init__(self):
        super().__init__(durable=True)
        self.transport_options = {
            "visibility_timeout": VISIBILITY_TIMEOUT,
            "unacked_mutex_expire": 1,  # A worker that dies with it would hold up every redelivery.
        }

    def contents(self):
        return [key.decode() for key in self.client.keys("celery*") + self.client.keys("unacked")]


class RabbitMQ(servers.RabbitMQ):
    def __init__(self):
        super().__init__()
        # Without confirmations, a restart loses calls before the library has seen them.
        self.transport_options = {"confirm_publish": True}

    def contents(self):
        """Only its own command counts the unacknowledged messages too."""
        control = servers.program("rabbitmqctl", "/usr/lib/rabbitmq/bin")
        command = [control, "list_queues", "--silent", "name", "messages"]
        environment = os.environ | self.environment
        rows = subprocess.check_output(command, env=environment, text=True).splitlines()
        return [name for name, count in map(str.split, rows) if int(count)]


BROKERS = {broker.__name__.lower(): broker for broker in (Redis, RabbitMQ)}
