"""A process that makes its share of the calls. The seed and a call's number decide all of it."""

import random
import time
from pathlib import Path

from celery import chain, signals
from kombu.exceptions import OperationalError

from celery_dlock import BackendUnavailable, DuplicateTask
from tests.faults import locks
from tests.faults.app import app, journal, settings
from tests.faults.terms import KINDS, ORDERED_KEYS, PAUSED_KEYS, keys_of, load

#: Senders hold back while the broker has this many, so a slow machine only makes a run longer.
_BACKLOG = 40
_LOAD = load(settings["load"], settings["parking"], settings["pool"])
_probe = app.connection_for_write()


def draw(dice):
    """The links of a call, each a kind and its arguments. Only a chain has several."""
    (names,) = dice.choices(list(_LOAD), list(_LOAD.values()))
    links = []
    for name in names:
        kind = KINDS[name]
        seconds = kind.seconds * (1 if name in ("slow", settings["load"]) else dice.uniform(0.1, 1))
        spread = ORDERED_KEYS if settings["load"] == "ordered" else kind.spread
        links.append((name, (dice.randrange(spread), dice.randrange(spread), seconds)))
    return links


def call(number):
    dice = random.Random(f"{settings['seed']} call {number}")
    if not (links := draw(dice)):
        locks.start_pause(dice.choice(PAUSED_KEYS))
        return
    # A call that brings its own id is never de-duplicated, so only the library can choose that.
    noted = [
        [None if KINDS[name].dedupe else f"{number}.{i}", name, keys_of(name, *arguments[:2])]
        for i, (name, arguments) in enumerate(links)
    ]
    journal.write("call", number=number, links=noted)
    try:
        journal.write("answer", number=number, id=send(links, noted))
    except (BackendUnavailable, OperationalError):
        journal.write("answer", number=number, id=None)


def send(links, noted):
    id, name, keys = noted[0]
    if KINDS[name].policy == "lock":
        locks.start_lock(id, name, keys, seconds=links[0][1][-1])
        return id
    steps = [
        signature(name, arguments, id)
        for (name, arguments), (id, *_) in zip(links, noted, strict=True)
    ]
    try:
        return (chain(steps) if steps[1:] else steps[0]).apply_async().id
    except DuplicateTask as duplicate:
        return duplicate.holder.task_id


def signature(name, arguments, id):
    items = [[id]] if KINDS[name].policy == "collect" else []
    return app.tasks[name].si(*arguments, *items).set(task_id=id)


@signals.before_task_publish.connect
def note_id(headers, **_):
    journal.write("publish", id=headers["id"])


def is_backed_up():
    try:
        _probe.ensure_connection(max_retries=0)
        queue = app.amqp.queues["celery"](_probe.default_channel)
        return queue.queue_declare().message_count > _BACKLOG
    except (OperationalError, *_probe.connection_errors, *_probe.channel_errors):
        _probe.collect()
        return False


def main():
    faults_over = Path(settings["folder"]) / "faults-over"
    journal.write("ready")
    due = time.monotonic()
    for number in range(*settings["numbers"]):
        if number >= settings["tasks"] and faults_over.exists():
            return
        due = max(due + settings["interval"], time.monotonic() - 1)
        time.sleep(max(due - time.monotonic(), 0))
        for _ in range(600):
            if not is_backed_up():
                break
            time.sleep(0.05)
        call(number)


if __name__ == "__main__":
    main()
