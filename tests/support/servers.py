"""Throwaway servers on loopback, and the Redis and RabbitMQ kinds."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import redis
from kombu import Connection

from tests.support.reaper import spawn
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
_claimed = []


def free_port():
    """A port below the ephemeral range, claimed against other test processes until this one ends.

    So it is still free when a server comes back from a restart.
    """
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError), socket.socket() as probe:
            claim.bind(("127.0.0.2", port))
            probe.bind(("127.0.0.1", port))
            _claimed.append(claim)
            return port
        claim.close()


def program(name, *folders):
    """The path of a server's program. One that is missing fails the test."""
    places = [*map(str, folders), str(ROOT / ".servers/bin"), os.environ["PATH"], "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(places))
    assert path, f"{name} is not installed. Run tests/get-servers, or put it on PATH."
    return path


class Server:
    """A process with its own folder and port. Subclasses give `command` and `answers`."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="dlock-"))
        self.folder.chmod(0o777)
        self.port = free_port()
        self.process = None
        self.environment = {}

    def command(self):
        raise NotImplementedError

    def answers(self):
        """Return something true once the server is ready; raising counts as not yet."""
        raise NotImplementedError

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = spawn(
                [str(part) for part in self.command()],
                cwd=self.folder,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        until(self._ready, timeout=120, what=self.logs)
        return self

    def _ready(self):
        assert self.process.poll() is None, self.logs()
        with suppress(Exception):
            return self.answers()

    def logs(self):
        return (self.folder / "log").read_text(errors="replace")

    def send(self, number):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def freeze(self):
        self.send(signal.SIGSTOP)

    def thaw(self):
        self.send(signal.SIGCONT)

    def stop(self):
        self.send(self.stop_signal)
        self.thaw()
        if self.process:
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Redis(Server):
    def __init__(self, *arguments, durable=False):
        super().__init__()
        persistence = ("--appendonly", "yes", "--appendfsync", "always") if durable else ()
        self.arguments = (*persistence, *arguments)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=10)

    def command(self):
        address = ("--bind", "127.0.0.1", "--port", self.port)
        return [program("redis-server"), *address, "--save", "", *self.arguments]

    def answers(self):
        with suppress(redis.AuthenticationError):
            self.client.ping()
        return True


class _PortMapper(Server):
    def command(self):
        return [program("epmd"), "-address", "127.0.0.1", "-port", self.port]

    def answers(self):
        with socket.create_connection(("127.0.0.1", self.port)):
            return True


class RabbitMQ(Server):
    def __init__(self):
        super().__init__()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self._mapper = _PortMapper()
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\ndisk_free_limit.absolute = 1MB\n"
        )
        (self.folder / "plugins").write_text("[].")
        self.environment = {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self._mapper.port),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "mnesia"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
        }

    def command(self):
        return [program("rabbitmq-server", "/usr/lib/rabbitmq/bin")]

    def answers(self):
        with Connection(self.url) as connection:
            return connection.ensure_connection(max_retries=0).connected

    def control(self, *arguments):
        command = [program("rabbitmqctl", "/usr/lib/rabbitmq/bin"), *map(str, arguments)]
        subprocess.run(command, env={**os.environ, **self.environment}, check=True)

    def __enter__(self):
        self._mapper.start()
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._mapper.__exit__()
