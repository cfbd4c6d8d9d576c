"""The default store is on the server and in the database that Celery's own client uses."""

from types import SimpleNamespace
from urllib.parse import quote

import celery
import pytest
import redis
from celery import Celery

from celery_dlock import Lock
from tests.support.certificates import certify
from tests.support.servers import Redis, free_port

pytestmark = pytest.mark.server

PROVIDER = f"{__name__}.Provider"
NO_REDIS = "amqp://127.0.0.1:9"
has_providers = pytest.mark.skipif(celery.VERSION < (5, 6), reason="new in Celery 5.6")


class Provider(redis.CredentialProvider):
    def get_credentials(self):
        return "app", "secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, tls = tmp_path_factory.mktemp("r"), free_port()
    arguments = (
        *("--tls-port", tls, "--tls-auth-clients", "no", "--unixsocket", folder / "s"),
        *("--tls-cert-file", certify(folder), "--tls-key-file", folder / "key.pem"),
    )
    with Redis(*arguments) as server:
        server.client.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all")
        server.places = SimpleNamespace(port=server.port, tls=tls, socket=quote(str(folder / "s")))
        yield server


def app_with(server, settings):
    app = Celery()
    for name, value in settings.items():
        text = value.format(**vars(server.places)) if isinstance(value, str) else value
        app.conf[name] = int(text) if name.endswith("_port") else text
    return app


def assert_same_place(server, client):
    """Celery's client finds the lease, and both have logged in as the same user."""
    before = {each["id"] for each in server.client.client_list()}
    with Lock("job", wait=0):
        ours = [each for each in server.client.client_list() if each["id"] not in before]
        assert client.exists("dlock:lease:lock:job")
        assert {each["user"] for each in ours} <= {client.client_info()["user"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"broker_url": "redis://127.0.0.1/1", "broker_port": "{port}"},
        {"broker_url": "redis://127.0.0.1:{port}/2", "broker_port": "9", "broker_vhost": "3"},
        {"broker_url": "redis://127.0.0.1:{port}", "broker_vhost": "4"},
        {"broker_url": "redis://:secret@127.0.0.1:{port}/5", "broker_user": "app"},
        {"broker_url": "redis://app@127.0.0.1:{port}/5", "broker_password": "secret"},
        {"broker_host": "127.0.0.1", "broker_transport": "redis", "broker_port": "{port}"},
        {"broker_url": "redis://127.0.0.1:{port}/7", "broker_use_ssl": True},
        {"broker_url": "rediss://127.0.0.1:{tls}/8"},
        {"broker_url": "redis://127.0.0.1:{tls}/8", "broker_use_ssl": {"ssl_cert_reqs": None}},
        {"broker_url": "redis+socket://{socket}", "broker_vhost": "9", "broker_port": "9"},
        pytest.param(
            {"broker_url": f"redis://127.0.0.1:{{port}}/10?credential_provider={PROVIDER}"},
            marks=has_providers,
        ),
    ],
    ids=str,
)
def test_with_a_redis_broker(server, settings):
    with app_with(server, settings) as app, app.connection_for_write() as connection:
        assert_same_place(server, connection.default_channel.client)


@pytest.mark.parametrize(
    "settings",
    [
        {"result_backend": "redis:///1", "redis_host": "127.0.0.1", "redis_port": "{port}"},
        {"result_backend": "redis://127.0.0.1", "redis_port": "{port}", "redis_db": 2},
        {
            "result_backend": "redis",
            "redis_host": "127.0.0.1",
            "redis_port": "{port}",
            "redis_db": 3,
        },
        {"result_backend": "redis://:secret@127.0.0.1:{port}/4", "redis_username": "app"},
        {"result_backend": "redis+socket://{socket}", "redis_db": 5, "redis_port": "9"},
        {"result_backend": "rediss://127.0.0.1:{tls}/6?ssl_cert_reqs=CERT_NONE"},
        *(
            pytest.param(
                {
                    "result_backend": "redis://127.0.0.1:{port}/7",
                    "redis_backend_credential_provider": provider,
                },
                marks=has_providers,
                id=f"provider-{type(provider).__name__}",
            )
            for provider in (PROVIDER, Provider())
        ),
    ],
    ids=str,
)
def test_with_a_redis_result_backend(server, settings):
    with app_with(server, {"broker_url": NO_REDIS, **settings}) as app:
        assert_same_place(server, app.backend.client)
