"""A process that imports this collects garbage only in the middle of a subscription."""

import gc

from redis.client import PubSub

_execute = PubSub._execute


def execute(pubsub, connection, command, *args, **options):
    if args[:1] == ("SUBSCRIBE",):
        gc.collect()
    return _execute(pubsub, connection, command, *args, **options)


gc.disable()
PubSub._execute = execute
