"""SQS as moto imitates it, on loopback."""

import os
import socket
import sys

from tests.support.servers import Server

#: With these, boto looks for no credentials and reaches no other host.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}


class SQS(Server):
    def __init__(self):
        super().__init__()
        self.url = f"sqs://dummy:dummy@127.0.0.1:{self.port}"
        self.options = {"is_secure": False, "wait_time_seconds": 1, "polling_interval": 0.1}
        self.environment = OFFLINE
        self.client_environment = {**OFFLINE, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]

    def answers(self):
        with socket.create_connection(("127.0.0.1", self.port)):
            return True
