"""The text of one trace: its lines, with stable names in place of random values."""

import json
import os
import re
import time
from collections import Counter
from contextlib import contextmanager

_RANDOM = re.compile(r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{24,28})\b")


def number(value):
    return f"{round(value, 3):.10g}"


def show(value):
    if isinstance(value, float):
        return number(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, BaseException):
        return f"{type(value).__name__}({value})"
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else str(value)


def words(*parts, **fields):
    """A switch shows as its name. A field that is ``None``, false or empty is left out."""
    named = (
        name if value is True else f"{name}={show(value)}"
        for name, value in fields.items()
        if value is not None and value is not False and value not in ("", [], ())
    )
    return " ".join(filter(None, [*parts, *named]))


class Trace:
    def __init__(self):
        self._start = time.time()
        self._lines, self._names, self._counts = [], {}, Counter()
        self._muted = False
        #: Write a derived key's digest in full.
        self.verbatim = False

    def name(self, kind, value):
        """The stable name of a random value. Any other value stands for itself."""
        return value if self._muted else _RANDOM.sub(lambda m: self._name(kind, m[0]), value)

    def alias(self, kind, value):
        """A stable name for a value that does not look random."""
        return self._name(kind, value) if value and not self._muted else ""

    def moment(self, unix_time):
        return f"@{number(unix_time - self._start)}"

    def add(self, kind, text):
        if not self._muted:
            self._lines.append((number(time.time() - self._start), f"{kind} {self._clean(text)}"))

    def append(self, text):
        if not self._muted:
            moment, line = self._lines.pop()
            self._lines.append((moment, f"{line} | {self._clean(text)}"))

    @contextmanager
    def muted(self):
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def text(self):
        lines, last = [], "0"
        for moment, line in self._lines:
            indent = "" if line.startswith(">") else "  "
            lines.append(f"{moment if moment != last else '':>7} {indent}{line}\n")
            last = moment
        return "".join(lines)

    def _name(self, kind, value):
        if value not in self._names:
            self._counts[kind] += 1
            self._names[value] = f"{kind}-{self._counts[kind]}"
        return self._names[value]

    def _clean(self, text):
        text = re.sub(rf'(pid"?:? ?){os.getpid()}\b', r"\1PID", text)
        if not self.verbatim:
            text = re.sub(r":([0-9a-f]{4})[0-9a-f]{28}\b", r":\1", text)  # A derived key.
        return _RANDOM.sub(lambda m: self._name("call" if "-" in m[0] else "token", m[0]), text)
