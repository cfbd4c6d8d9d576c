"""Queues with every kind of binding. A lab's settings are JSON, which can't hold them."""

import json
import os

from kombu import Exchange, Queue, binding
from kombu.common import Broadcast


def queues(base, driver):
    def exchange(kind):
        return Exchange(f"{base}-{kind}", kind)

    def queue(name, *args, **arguments):
        return Queue(f"{base}-{name}", *args, queue_arguments=arguments or None)

    if driver == "quorum":
        quorum = {"x-queue-type": "quorum"}
        limited = {"x-delivery-limit": 3, "x-dead-letter-exchange": f"{base}-dead"}
        return [
            Queue(base, exchange("topic"), "work", queue_arguments=quorum),
            queue("limited", exchange("topic"), "limited", **quorum, **limited),
        ]
    everywhere = [
        Queue(base, Exchange(base), base),
        queue("jobs", exchange("direct"), "jobs.a"),
        queue("left", exchange("direct"), "both"),
        queue("right", exchange("direct"), "both"),
        queue("media", [binding(exchange("topic"), "media.*")]),
    ]
    if driver == "sqs":
        return [*everywhere, queue("line.fifo", exchange("direct"), "line")]
    everywhere += [queue("fan", exchange("fanout")), Broadcast(f"{base}-all")]
    if driver == "redis":
        return everywhere
    return [
        *everywhere,
        queue("fan2", exchange("fanout")),
        queue("pdf", [binding(exchange("headers"), arguments={"kind": "pdf"})]),
        queue("mortal", exchange("direct"), "mortal", **{"x-dead-letter-exchange": f"{base}-dead"}),
    ]


def settings(base, driver):
    routes = {"retry_impatient": {"queue": f"{base}-all"}}
    return {"task_queues": queues(base, driver), "task_routes": routes}


if "LAB_QUEUES" in os.environ:  # As a worker's CELERY_CONFIG_MODULE.
    _base = json.loads(os.environ["LAB"])["config"]["task_default_queue"]
    task_queues, task_routes = settings(_base, os.environ["LAB_QUEUES"]).values()
