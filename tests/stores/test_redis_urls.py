"""None of these connects."""

import traceback

import pytest

from celery_dlock.backends import open_backend
from celery_dlock.errors import ConfigurationError

SECRET = "hunter2"
AT = f":{SECRET}@127.0.0.1"
GOOD = [
    f"redis://{AT}:1/0",
    f"rediss://user{AT}:1/0?ssl_cert_reqs=CERT_REQUIRED",
    f"redis+socket:///tmp/none.sock?password={SECRET}",
    f"sentinel://{AT}:1/0?master_name=m;sentinel://{AT}:2/0;",
    f"redis+cluster://{AT}:1,127.0.0.1:2",
    f"redis+cluster://{AT}:1;redis+cluster://{AT}:2?replicas=1",
    f"redlock://{AT}:1,127.0.0.1:2,[::1]:3/0?quarantine=5",
    f"redlock://{AT}:1;redlock://{AT}:2;redlock://{AT}:3",
]
SINGLE, _, _, SENTINEL, CLUSTER, _, _, REDLOCK = GOOD


def refusal(url, options=None):
    with pytest.raises(ConfigurationError) as caught:
        open_backend(url, options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize("url", GOOD)
def test_a_backend_shows_no_password(url):
    shown = repr(open_backend(url))
    assert shown.startswith(url.partition("://")[0])
    assert SECRET not in shown


@pytest.mark.parametrize("url", GOOD)
def test_an_unknown_option_is_named(url):
    assert "'colour'" in refusal(url, {"colour": SECRET})


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        (f"redis://{AT}:port/0", "its port"),
        (f"redis://{AT}:99999/0", "its port"),
        (f"redis://:{SECRET}/x@127.0.0.1/0", "its port"),
        (f"redis://:#{SECRET}@127.0.0.1/0", "an @ after its host"),
        (f"redis://:1?{SECRET}=x@127.0.0.1/0", "an @ after its host"),
        (f"redis://{AT}/zero", "database is no number"),
        (f"redis://{AT}:1;redis://{AT}:2", "several servers"),
        (f"redis://{AT}:1,127.0.0.1:2", "several servers"),
        (f"redis+socket://:{SECRET}@", "names no socket"),
        (f"sentinel://{AT}:1;sentinel://{AT}:port", "its port"),
        (f"redis+cluster://{AT}:1/3", "only database 0"),
        (f"redis+cluster://:{SECRET}@", "no host"),
        (f"redlock://{AT}:1,127.0.0.1:2", "three nodes or more"),
        (f"redlock://{AT},127.0.0.1:6379,127.0.0.1:2", "each of them once"),
        (f"redlock://{AT}:1,,127.0.0.1:2", "no host"),
        (f"redlock://{AT}:1,[::1,127.0.0.1:2", "its host"),
    ],
)
def test_a_malformed_url_is_refused_with_an_example(url, fault):
    message = refusal(url)
    assert fault in message
    assert f"Write it as {url.partition('://')[0]}://" in message


@pytest.mark.parametrize(
    ("url", "options", "remedy"),
    [
        (f"sentinel://{AT}", {}, "{'master_name': 'mymaster'}"),
        (SENTINEL, {"sentinel_kwargs": SECRET}, "must be a dict"),
        (SENTINEL, {"sentinel_kwargs": {"colour": SECRET}}, "'colour'"),
        (SENTINEL, {"min_other_sentinels": "some"}, "a whole number"),
        (SINGLE, {"replicas": "all"}, "a whole number"),
        (SINGLE, {"socket_timeout": "soon"}, "give seconds"),
        (SINGLE, {"ssl_cert_reqs": "maybe"}, "Correct dlock_backend_options"),
        (SINGLE, {"credential_provider": "no.such.Class"}, "dotted path"),
        (CLUSTER, {"replicas": -1}, "a whole number"),
        (REDLOCK, {"replicas": 1}, "'replicas'"),
        (REDLOCK, {"quarantine": "long"}, "give seconds"),
    ],
)
def test_a_wrong_option_is_refused_with_its_remedy(url, options, remedy):
    assert remedy in refusal(url, options)


def test_a_backend_shows_the_server_that_its_options_name():
    assert repr(open_backend("redis:///1", {"host": "db", "port": 7000})) == "redis://db:7000/1"
