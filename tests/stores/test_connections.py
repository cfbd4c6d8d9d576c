import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock.backends._connections import MOST, Connections, go_first
from tests.support.waiting import until


@pytest.fixture
def closed():
    return []


@pytest.fixture
def connections(closed):
    return Connections(itertools.count().__next__, closed.append, (OSError,))


def test_only_so_many_are_opened(connections):
    taken = [connections.take(1) for _ in range(MOST)]
    with pytest.raises(TimeoutError, match="stayed busy"):
        connections.take(0.01)
    taken[1].put_back()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(connections.take, 1).result() is taken[1]


def test_an_interrupted_connection_is_closed_and_frees_its_place(connections, closed):
    for _ in range(MOST + 1):
        with pytest.raises(KeyboardInterrupt), connections.borrow(1):
            raise KeyboardInterrupt
    assert closed == list(range(MOST + 1))


def test_a_connection_that_is_never_put_back_frees_its_place(connections):
    assert [connections.take(1).connection for _ in range(MOST + 1)] == list(range(MOST + 1))


def test_renewal_opens_one_more_if_the_others_stay_busy(connections):
    taken = [connections.take(1) for _ in range(MOST)]
    with ThreadPoolExecutor(1, initializer=go_first) as renewer:
        assert renewer.submit(connections.take, 30).result().connection == len(taken)


def test_on_a_full_server_callers_take_turns_and_renewal_goes_first():
    free, served = ["the only one"], []

    def connect():
        if not free:
            raise ConnectionRefusedError
        return free.pop()

    def use(who):
        if who == "renewal":
            go_first()
        with connections.borrow(30):
            served.append(who)

    connections = Connections(connect, free.append, (OSError,))
    threads = [threading.Thread(target=use, args=(who,)) for who in ("a", "b", "renewal")]
    with connections.borrow(1) as borrowed:
        for waiting, thread in enumerate(threads, 1):
            thread.start()
            until(lambda n=waiting: borrowed._pool._full_until and len(borrowed._pool.line) == n)
    for thread in threads:
        thread.join()
    assert served == ["renewal", "a", "b"]
