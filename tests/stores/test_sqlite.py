"""The files of an SQLite store."""

import os
import stat
import subprocess
import sys
from contextlib import ExitStack
from subprocess import PIPE

import pytest

from celery_dlock import ConfigurationError, Lock
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._sql import sqlite
from tests.support.waiting import until

KEY = Name("job")
RIVAL = """
import sys
from celery_dlock.backends import Claim, Name, open_backend
print(bool(open_backend(sys.argv[1]).acquire(Name("job"), Claim("rival", 600)).fence), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/locks.db"


@pytest.fixture
def rival_acquires():
    """In another process, which keeps the file open."""
    with ExitStack() as stack:

        def acquires(url):
            command = [sys.executable, "-c", RIVAL, url]
            rival = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE))
            return rival.stdout.readline() == b"True\n"

        yield acquires


def modes(folder):
    return [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()]


@pytest.mark.parametrize("pattern", ["locks.db*", "locks.db", "locks.db-*"])
def test_a_holder_learns_that_its_file_was_deleted(url, tmp_path, pattern, rival_acquires):
    backend = open_backend(url)
    backend.acquire(KEY, Claim("a", 600))
    for file in tmp_path.glob(pattern):
        file.unlink()
    assert rival_acquires(url)
    assert backend.renew([(KEY, "a", 600)], 9) == [False]
    assert [tenure.owner for tenure in backend.inspect(KEY)] == ["rival"]


def test_a_lock_is_lost_with_its_file_and_can_be_acquired_again(url, tmp_path, rival_acquires):
    backend = open_backend(url)  # With the rival's prefix, whatever the current app has.
    with Lock("job", backend=backend, ttl=2) as lease:
        for file in tmp_path.iterdir():
            file.unlink()
        until(lambda: lease.lost)
    with Lock("job", backend=backend, wait=0):
        assert not rival_acquires(url)


def test_files_that_are_deleted_as_it_connects_are_not_used_on(url, monkeypatch, rival_acquires):
    connect = sqlite._connect

    def connect_and_lose_the_log(path):
        monkeypatch.undo()
        connection = connect(path)
        for file in path.parent.glob("*.db-*"):
            file.unlink()
        return connection

    monkeypatch.setattr(sqlite, "_connect", connect_and_lose_the_log)
    (backend := open_backend(url)).inspect(KEY)
    assert backend.acquire(KEY, Claim("a", 600)).fence
    assert not rival_acquires(url)


@pytest.mark.parametrize(("folder", "expected"), [(0o777, 0o600), (0o2770, 0o660)])
def test_others_cannot_read_a_new_store(url, tmp_path, folder, expected):
    tmp_path.chmod(folder)
    umask = os.umask(0o022)
    try:
        open_backend(url).acquire(KEY, Claim("a", 600))
    finally:
        os.umask(umask)
    assert modes(tmp_path) == [expected] * 3


def test_a_network_file_system_is_refused(tmp_path, monkeypatch):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        f"/dev/sda / ext4 rw 0 0\nfiler:/all {tmp_path}/for\\040all nfs4 rw 0 0\n"
        f"tmpfs {tmp_path}/for\\040all/local tmpfs rw 0 0\n"
    )
    monkeypatch.setattr("celery_dlock.backends._sql.sqlite._MOUNTS", mounts)
    open_backend(f"sqlite:///{tmp_path}/for all/local/locks.db")
    with pytest.raises(ConfigurationError, match=r"network file system \(nfs4\)"):
        open_backend(f"sqlite:///{tmp_path}/for all/locks.db")


def test_the_store_of_an_earlier_release_is_closed_to_others(url, tmp_path, rival_acquires):
    assert rival_acquires(url)
    for file in tmp_path.iterdir():
        file.chmod(0o664)
    assert open_backend(url).inspect(KEY)
    assert modes(tmp_path) == [0o660] * 3
