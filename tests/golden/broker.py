"""Writes each message that reaches kombu's memory broker into the trace, and keeps it."""

import base64
from datetime import datetime
from unittest.mock import patch

from kombu.transport import memory
from kombu.utils import json

from tests.golden.trace import show, words


def header(trace, headers):
    """The package's header, less its version and the task id where they are as expected."""
    if "dlock" not in headers:
        return "{no header}"
    fields = dict(sorted(headers["dlock"].items()))
    fields.pop("waiter", None)  # A copy of what the store has.
    for name, value in fields.items():
        if name == "sending":
            fields[name] = trace.name(name, value)
        elif name in ("entry", "rank"):
            fields[name] = trace.alias(name, value)
        elif name in ("turn", "order"):
            fields[name] = bool(value)
        elif name in ("sent", "since"):
            fields[name] = trace.moment(value)
    for name, expected in (("v", 1), ("id", headers["id"])):
        if fields.setdefault(name, "missing") == expected:
            del fields[name]
    return f"{{{words(**fields)}}}"


class Broker:
    #: Publishing fails.
    down = False
    #: The next message arrives, and its publishing fails all the same.
    loses_reply = False

    def __init__(self, trace):
        self._trace, self._originals = trace, {}
        #: Messages that no worker has received, oldest first.
        self.messages = []

    def installed(self):
        return patch.object(memory.Channel, "_put", self._put)

    def _put(self, queue, message, **_):
        message = json.loads(json.dumps(message))
        headers = message["headers"]
        who = f"{headers['task']}[{headers['id']}]"
        if self.down:
            self._trace.add("publish", f"{who} -> unavailable")
            raise ConnectionRefusedError("down")
        self.messages.append(message)
        sending = headers["id"], headers.get("dlock", {}).get("sending")
        parts = _parts(queue, message)
        if original := self._originals.get(sending):
            changed = sorted(n for n in {*parts, *original} if parts.get(n) != original.get(n))
            about = words("again", changed=changed)
        else:
            self._originals[sending] = parts
            about = self._describe(queue, message)
        self._trace.add("publish", words(who, about, header(self._trace, headers)))
        if self.loses_reply:
            self.loses_reply = False
            raise TimeoutError("no reply")

    def _describe(self, queue, message):
        headers = message["headers"]
        args, kwargs, _ = json.loads(base64.b64decode(message["body"]))
        moments = {
            name: self._trace.moment(datetime.fromisoformat(headers[name]).timestamp())
            for name in ("eta", "expires")
            if headers[name]
        }
        return words(
            show(args)[:40],
            kwargs=sorted(kwargs),
            queue=queue != "celery" and queue,
            retries=headers["retries"] or None,
            parent=headers["parent_id"],
            **moments,
        )


def _parts(queue, message):
    """All that must be the same when a message is sent again."""
    parts = {**message, **message["headers"], **message["properties"], "queue": queue}
    ignored = ("headers", "properties", "dlock", "delivery_tag")
    return {name: value for name, value in parts.items() if name not in ignored}
