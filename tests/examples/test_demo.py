import signal

import pytest

from tests.examples.timeline import check_demo
from tests.support.servers import Redis, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def in_mid_scene(playground):
    process = playground.start("demo.py")
    assert any(line.startswith("1. ") for line in process.stdout)
    assert len(playground.processes()) == 3
    return process


def test_it_shows_its_scenes_whatever_broker_the_environment_names(playground):
    playground.environment["CELERY_BROKER_URL"] = f"redis://127.0.0.1:{free_port()}/0"
    check_demo(playground.run("demo.py"))


def test_it_fails_if_runs_overlap(playground):
    playground.edit("demo.py", 'base=SingletonTask, unique_on="resource", lock_ttl=TTL', "")
    later_scenes = ["long_task()", "in_turn()", "tenants()", "crash(cluster)"]
    playground.edit("demo.py", "\n        ".join(later_scenes), "")
    assert "OVERLAP on index: first and second" in playground.run("demo.py", status=1)


def test_ctrl_c_leaves_nothing_behind(playground):
    process = in_mid_scene(playground)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in playground.finish(process, status=130)


def test_its_workers_do_not_outlive_it(playground):
    in_mid_scene(playground).kill()
    until(lambda: not playground.processes(), what=playground.processes)


@pytest.mark.parametrize(
    ("scheme", "status", "said"), [("redis", 1, "can't be used"), ("amqp", 2, "such as redis://")]
)
def test_a_broker_that_it_cannot_use_is_named_without_its_password(
    playground, scheme, status, said
):
    url = f"{scheme}://:hunter2@127.0.0.1:{free_port()}/0"
    output = playground.run("demo.py", "--broker", url, status=status)
    assert said in output
    assert "hunter2" not in output
    assert "Traceback" not in output


@pytest.mark.server
def test_on_redis_it_touches_only_its_own_keys(playground):
    with Redis() as server:
        client = server.client
        for key in ("celery", "A", "unacked", "_kombu.binding.celery", "dlock:x"):
            client.rpush(key, "someone else's")
        before = {key: client.dump(key) for key in client.scan_iter()}
        client.execute_command("ACL SETUSER demo on >secret +@all -flushdb -flushall -keys")
        client.execute_command("ACL SETUSER demo resetchannels ~dlock-example-*")

        check_demo(
            playground.run("demo.py", "--broker", server.url.replace("//", "//demo:secret@"))
        )
        assert client.acl_log() == []
        assert {key: client.dump(key) for key in client.scan_iter()} == before
