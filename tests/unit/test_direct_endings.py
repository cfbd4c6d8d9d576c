import threading
from types import SimpleNamespace

from celery_dlock._celery.worker.direct.endings import Ending, Endings, Woken


def test_a_worker_that_closes_waits_for_the_message_that_its_thread_is_publishing():
    began, may_end, published = threading.Event(), threading.Event(), []

    def publish(message):
        began.set()
        may_end.wait(10)
        published.append(message)

    endings = Endings(SimpleNamespace(publish=publish))
    endings.add(Woken("task", "message", b""), Ending.PASSED_ON)
    threading.Thread(target=endings.publish).start()
    assert began.wait(10)
    threading.Timer(0.05, may_end.set).start()
    endings.publish()
    assert published == ["message"]
